package drain

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"metropolis.local/metropolis/internal/trust/identity"
)

// annotation marks a cordon as ours.
const annotation = identity.CordonAnnotation

// Uncordon lifts a cordon that a Drain made, and no other. An absent Node has none.
func Uncordon(ctx context.Context, kube kubernetes.Interface, name string) error {
	return patchIf(ctx, kube, name, false, nil, func(node *corev1.Node) bool {
		return metav1.HasAnnotation(node.ObjectMeta, annotation)
	})
}

// cordon leaves a Node that is cordoned already as it is, so an operator's cordon stays theirs.
func cordon(ctx context.Context, kube kubernetes.Interface, name string) error {
	return patchIf(ctx, kube, name, true, new("true"), func(node *corev1.Node) bool {
		return !node.Spec.Unschedulable
	})
}

// patchIf changes the cordon and its mark together, on the same version of the Node that needed saw.
func patchIf(ctx context.Context, kube kubernetes.Interface, name string, unschedulable bool, mark *string, needed func(*corev1.Node) bool) error {
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil || !needed(node) {
			return err
		}
		patch, err := json.Marshal(map[string]any{
			"metadata": map[string]any{"resourceVersion": node.ResourceVersion, "annotations": map[string]*string{annotation: mark}},
			"spec":     map[string]bool{"unschedulable": unschedulable},
		})
		if err != nil {
			return err
		}
		_, err = kube.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// IsReady reports whether a Node has its Ready condition.
func IsReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}
