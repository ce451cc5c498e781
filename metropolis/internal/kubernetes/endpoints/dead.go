package endpoints

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"
)

// RemoveDead takes the pods of dead nodes out of their Services, and returns how many that were. It
// spares each pod of a Service that has no endpoint elsewhere: if the nodes do live, that Service still works.
func RemoveDead(ctx context.Context, client kubernetes.Interface, nodes sets.Set[string]) (int, error) {
	var ready []corev1.Pod
	for node := range nodes {
		pods, err := podsOn(ctx, client, node)
		if err != nil {
			return 0, err
		}
		ready = append(ready, slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !isReady(&pod) })...)
	}
	removable, listed := sets.New[types.UID](), sets.New[string]()
	for _, pod := range ready {
		if listed.Has(pod.Namespace) {
			continue
		}
		listed.Insert(pod.Namespace)
		list, err := client.DiscoveryV1().EndpointSlices(pod.Namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return 0, fmt.Errorf("listing the EndpointSlices of %s: %w", pod.Namespace, err)
		}
		removable.Insert(dispensable(list.Items, nodes).UnsortedList()...)
	}
	ready = slices.DeleteFunc(ready, func(pod corev1.Pod) bool { return !removable.Has(pod.UID) })
	return len(ready), eachPod(ready, func(pod *corev1.Pod) error {
		return markUnready(ctx, client, pod, "NodeUnreachable", "Neither the curators nor other workers can reach the pod's node.")
	})
}

// dispensable returns the pods on dead nodes that are endpoints in one namespace, and none of whose Services needs them.
func dispensable(all []discoveryv1.EndpointSlice, dead sets.Set[string]) sets.Set[types.UID] {
	served, affected := sets.New[string](), map[string][]types.UID{}
	for _, slice := range all {
		service := slice.Labels[discoveryv1.LabelServiceName]
		for _, e := range slice.Endpoints {
			switch {
			case !dead.Has(ptr.Deref(e.NodeName, "")):
				if takesTraffic(e) {
					served.Insert(service)
				}
			case e.TargetRef != nil:
				affected[service] = append(affected[service], e.TargetRef.UID)
			}
		}
	}
	pods, needed := sets.New[types.UID](), sets.New[types.UID]()
	for service, uids := range affected {
		if pods.Insert(uids...); !served.Has(service) {
			needed.Insert(uids...)
		}
	}
	return pods.Difference(needed)
}
