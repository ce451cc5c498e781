// Package endpoints takes a node's pods out of their Services sooner than Kubernetes would: those of a
// node that has died, is about to go down, or has lost its role.
//
// It does so through each pod's Ready condition. A kubelet that turns out to live sets that right again.
package endpoints

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

// callsAtOnce has a full node done in a few round trips.
const callsAtOnce = 16

// eachPod calls f for all of a node's pods, whichever of them it fails for.
func eachPod(pods []corev1.Pod, f func(*corev1.Pod) error) error {
	var calls errgroup.Group
	calls.SetLimit(callsAtOnce)
	for _, pod := range pods {
		calls.Go(func() error {
			if err := f(&pod); !informercache.WrittenOrOvertaken(err) {
				return fmt.Errorf("pod %s/%s: %w", pod.Namespace, pod.Name, err)
			}
			return nil
		})
	}
	return calls.Wait()
}

func podsOn(ctx context.Context, client kubernetes.Interface, node string) ([]corev1.Pod, error) {
	list, err := client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()})
	if err != nil {
		return nil, fmt.Errorf("listing the pods of %s: %w", node, err)
	}
	return list.Items, nil
}

func isReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// notReady is a strategic merge patch for the status of a Pod or a Node. With a UID, it fits no successor of the same name.
func notReady(uid types.UID, reason, message string) []byte {
	condition := map[string]any{"type": "Ready", "status": "False", "reason": reason, "message": message, "lastTransitionTime": metav1.Now()}
	patch, _ := json.Marshal(map[string]any{ // These types always encode.
		"metadata": metav1.ObjectMeta{UID: uid},
		"status":   map[string]any{"conditions": []any{condition}},
	})
	return patch
}

func markUnready(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod, reason, message string) error {
	_, err := client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, notReady(pod.UID, reason, message), metav1.PatchOptions{}, "status")
	return err
}

// takesTraffic looks past the condition Ready, which is always true under publishNotReadyAddresses.
func takesTraffic(e discoveryv1.Endpoint) bool {
	return ptr.Deref(e.Conditions.Serving, ptr.Deref(e.Conditions.Ready, true)) && !ptr.Deref(e.Conditions.Terminating, false)
}
