package endpoints

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"
)

// RemovalTime is how long a former worker should leave its pods running, for RemoveFormer to reach every node.
const RemovalTime = time.Second + propagation

// RemoveFormer takes the pods of a node that is no longer a worker out of their Services. A drain leaves
// those of DaemonSets, and Kubernetes would take a minute to collect them.
func RemoveFormer(ctx context.Context, client kubernetes.Interface, node string) error {
	pods, err := podsOn(ctx, client, node)
	if err != nil {
		return err
	}
	err = eachPod(pods, func(pod *corev1.Pod) error {
		if !isReady(pod) {
			return nil
		}
		return markUnready(ctx, client, pod, "NodeRemoved", "The pod's node is no longer a worker.")
	})
	namespaces := sets.New[string]()
	for _, pod := range pods {
		namespaces.Insert(pod.Namespace)
	}
	for namespace := range namespaces {
		err = errors.Join(err, withdrawEndpoints(ctx, client, namespace, node))
	}
	return err
}

// withdrawEndpoints does at once what the controller-manager would, which may be seconds from leading.
func withdrawEndpoints(ctx context.Context, client kubernetes.Interface, namespace, node string) error {
	api := client.DiscoveryV1().EndpointSlices(namespace)
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		list, err := api.List(ctx, metav1.ListOptions{LabelSelector: discoveryv1.LabelManagedBy + "=endpointslice-controller.k8s.io"})
		if err != nil {
			return err
		}
		for _, slice := range list.Items {
			changed := false
			for i, e := range slice.Endpoints {
				if ptr.Deref(e.NodeName, "") == node && takesTraffic(e) {
					slice.Endpoints[i].Conditions.Ready, slice.Endpoints[i].Conditions.Serving, changed = new(false), new(false), true
				}
			}
			if !changed {
				continue
			}
			if _, err := api.Update(ctx, &slice, metav1.UpdateOptions{}); err != nil && !apierrors.IsNotFound(err) {
				return err
			}
		}
		return nil
	})
}
