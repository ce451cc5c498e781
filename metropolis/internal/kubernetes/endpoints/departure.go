package endpoints

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	discoveryinformers "k8s.io/client-go/informers/discovery/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

const (
	// The controller-manager answers both of these, and may be down.
	taintTimeout  = 2 * time.Second
	slicesTimeout = 5 * time.Second
	// propagation is for each node's kube-proxy, which syncs at most once a second.
	propagation  = 2 * time.Second
	pollInterval = 50 * time.Millisecond

	shutdownReason, shutdownMessage = "NodeShutdown", "The node is shutting down."
)

// A Departure is that of a node which is about to go down, and whose kubelet can no longer write.
type Departure struct {
	Node string
	// Reader may watch EndpointSlices, and Kubelet acts as the node's.
	Reader, Kubelet kubernetes.Interface
}

// Begin closes the node to new pods, deletes those that something will replace, and makes the others
// unready. It returns once no new connection is sent to any.
//
// The Node is made NotReady rather than cordoned, since its kubelet undoes that by itself in the next boot.
func (d Departure) Begin(ctx context.Context) error {
	if _, err := d.Kubelet.CoreV1().Nodes().Patch(ctx, d.Node, types.StrategicMergePatchType, notReady("", shutdownReason, shutdownMessage), metav1.PatchOptions{}, "status"); err != nil {
		return fmt.Errorf("marking the Node: %w", err)
	}
	pods, err := podsOn(ctx, d.Kubelet, d.Node)
	if err != nil || len(pods) == 0 {
		return err
	}
	var group informercache.Group
	defer group.Close()
	all, err := informercache.Follow[*discoveryv1.EndpointSlice](ctx, &group, discoveryinformers.NewEndpointSliceInformer(d.Reader, metav1.NamespaceAll, 0, nil), nil)
	if err != nil {
		return err
	}
	// By now the controller-manager may have begun, so an endpoint counts whatever its conditions.
	wasEndpoint := d.hasEndpoint(all(), func(discoveryv1.Endpoint) bool { return true })
	if slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return replaceable(&pod) }) {
		d.awaitTaint(ctx)
	}
	err = eachPod(pods, func(pod *corev1.Pod) error {
		// A pod that a webhook will not let go of is still made unready.
		if replaceable(pod) && d.delete(ctx, pod, nil) == nil || !isReady(pod) {
			return nil
		}
		return markUnready(ctx, d.Kubelet, pod, shutdownReason, shutdownMessage)
	})
	if !wasEndpoint {
		return err
	}
	_ = wait.PollUntilContextTimeout(ctx, pollInterval, slicesTimeout, true, func(context.Context) (bool, error) {
		return !d.hasEndpoint(all(), takesTraffic), nil
	})
	select {
	case <-time.After(propagation):
	case <-ctx.Done():
	}
	return err
}

// Finish removes the deleted pods, which must have stopped, so that a StatefulSet need not wait for the
// node. It also removes a replacement that was sent here before the scheduler knew better.
func (d Departure) Finish(ctx context.Context) error {
	pods, err := podsOn(ctx, d.Kubelet, d.Node)
	return errors.Join(err, eachPod(pods, func(pod *corev1.Pod) error {
		if pod.DeletionTimestamp == nil && !replaceable(pod) {
			return nil
		}
		return d.delete(ctx, pod, new(int64(0)))
	}))
}

// replaceable reports whether a pod has a controller that would run another elsewhere.
func replaceable(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	return owner != nil && owner.Kind != "DaemonSet" && owner.Kind != "Node" && !ended
}

func (d Departure) delete(ctx context.Context, pod *corev1.Pod, graceSeconds *int64) error {
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID)), GracePeriodSeconds: graceSeconds}
	return d.Kubelet.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)
}

// awaitTaint keeps replacements from being scheduled to this node.
func (d Departure) awaitTaint(ctx context.Context) {
	_ = wait.PollUntilContextTimeout(ctx, pollInterval, taintTimeout, true, func(ctx context.Context) (bool, error) {
		node, err := d.Kubelet.CoreV1().Nodes().Get(ctx, d.Node, metav1.GetOptions{})
		return err == nil && slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeNotReady }), err
	})
}

func (d Departure) hasEndpoint(all []*discoveryv1.EndpointSlice, counts func(discoveryv1.Endpoint) bool) bool {
	return slices.ContainsFunc(all, func(slice *discoveryv1.EndpointSlice) bool {
		return slices.ContainsFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool {
			return e.TargetRef != nil && ptr.Deref(e.NodeName, "") == d.Node && counts(e)
		})
	})
}
