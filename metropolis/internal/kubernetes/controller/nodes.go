package controller

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/drain"
	"metropolis.local/metropolis/internal/kubernetes/endpoints"
	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/metropolis/internal/kubernetes/taints"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// ownedLabelsKey is the annotation that lists the labels set from the roster.
	ownedLabelsKey = "metropolis.local/labels"

	workerLabel       = "node-role.kubernetes.io/worker"
	controlPlaneLabel = "node-role.kubernetes.io/control-plane"
)

// A nodeReconciler makes Kubernetes' Nodes follow the roster.
//
// Each write is decided from a roster fetched after the Node was read, and is
// conditional on that version of the Node. So controllers whose watches lag
// neither undo each other's work nor delete a worker that was just added.
type nodeReconciler struct {
	client kubernetes.Interface
	roster *roster
}

func (r *nodeReconciler) run(ctx context.Context) error {
	var group informercache.Group
	defer group.Close()
	nodes, err := informercache.Follow(ctx, &group, coreinformers.NewNodeInformer(r.client, 0, nil), trimNode)
	if err != nil {
		return err
	}
	supervisor.Healthy(ctx)
	for {
		nodesChanged, rosterChanged := group.Changed(), r.roster.latest.Changed()
		if err := r.reconcile(ctx, nodes()); err != nil {
			return err
		}
		select {
		case <-nodesChanged:
		case <-rosterChanged:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// trimNode keeps of the status only whether the Node is Ready.
func trimNode(node *corev1.Node) {
	ready := drain.IsReady(node)
	if node.Status = (corev1.NodeStatus{}); ready {
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	}
}

func (r *nodeReconciler) reconcile(ctx context.Context, nodes []*corev1.Node) error {
	var suspects []*corev1.Node
	latest := r.roster.latest.Get()
	for _, node := range nodes {
		if patch, remove := latest.plan(node); patch != nil || remove {
			suspects = append(suspects, node)
		}
	}
	if len(suspects) == 0 {
		return nil
	}
	fresh, err := r.roster.fetch(ctx)
	if err != nil {
		return err
	}
	var failures []error
	for _, node := range suspects {
		if err := r.correct(ctx, node, fresh); !informercache.WrittenOrOvertaken(err) {
			failures = append(failures, fmt.Errorf("correcting Node %s: %w", node.Name, err))
		}
	}
	return errors.Join(failures...)
}

func (r *nodeReconciler) correct(ctx context.Context, node *corev1.Node, fresh nodesByID) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	patch, remove := fresh.plan(node)
	if remove {
		supervisor.Log(ctx).Info("deleting a Node that is no worker", zap.String("name", node.Name))
		if err := endpoints.RemoveFormer(ctx, r.client, node.Name); err != nil {
			return err
		}
		return r.client.CoreV1().Nodes().Delete(ctx, node.Name, *metav1.NewRVDeletionPrecondition(node.ResourceVersion))
	}
	if patch == nil {
		return nil
	}
	data, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	_, err = r.client.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, data, metav1.PatchOptions{FieldManager: fieldManager})
	return err
}

// plan says what node needs: a merge patch, removal, or neither.
func (m nodesByID) plan(node *corev1.Node) (patch map[string]any, remove bool) {
	marked := node.Annotations[identity.NodeIDLabel]
	id := cmp.Or(marked, node.Labels[identity.NodeIDLabel])
	entry := m[id]
	switch {
	case id == "" || node.DeletionTimestamp != nil:
		return nil, false
	case entry != nil && entry.GetName() != node.Name:
		// The label alone, under another name, is someone's copy of a Node's labels.
		return nil, marked != ""
	case entry.GetRoles().GetKubernetesWorker() == nil:
		return nil, true
	default:
		return patchFor(node, entry), false
	}
}

// patchFor returns the merge patch that brings node in line with entry, or nil.
func patchFor(node *corev1.Node, entry *pb.RosterEntry) map[string]any {
	want := labelsOf(entry)
	labels := differences(node.Labels, want)
	for key := range strings.SplitSeq(node.Annotations[ownedLabelsKey], ",") {
		_, present := node.Labels[key]
		if _, wanted := want[key]; present && !wanted {
			labels[key] = nil
		}
	}
	annotations := differences(node.Annotations, map[string]string{
		identity.NodeIDLabel: entry.GetNodeId(),
		ownedLabelsKey:       strings.Join(slices.Sorted(maps.Keys(want)), ","),
	})
	spec := map[string]any{}
	if node.Spec.PodCIDR == "" && entry.GetPodCidr() != "" { // once set, it cannot change
		spec["podCIDR"], spec["podCIDRs"] = entry.GetPodCidr(), []string{entry.GetPodCidr()}
	}
	if merged := taints.Merge(node, entry.GetTaints()); entry.GetListsTaints() && !slices.Equal(merged, node.Spec.Taints) {
		spec["taints"] = merged
	}
	if kept := taints.Annotate(entry.GetTaints()); entry.GetListsTaints() && kept != node.Annotations[taints.Annotation] {
		annotations[taints.Annotation] = kept
	}
	// This mends what an operation could not: it was dropped, its leader was deposed, or it powered the node off.
	if metav1.HasAnnotation(node.ObjectMeta, identity.CordonAnnotation) && entry.GetMayUncordon() && drain.IsReady(node) {
		annotations[identity.CordonAnnotation], spec["unschedulable"] = nil, false
	}
	if len(labels)+len(annotations)+len(spec) == 0 {
		return nil
	}
	return map[string]any{
		"metadata": map[string]any{"resourceVersion": node.ResourceVersion, "labels": labels, "annotations": annotations},
		"spec":     spec,
	}
}

func labelsOf(entry *pb.RosterEntry) map[string]string {
	labels := map[string]string{}
	maps.Copy(labels, entry.GetLabels())
	labels[identity.NodeIDLabel], labels[workerLabel] = entry.GetNodeId(), ""
	if entry.GetRoles().GetKubernetesController() != nil {
		labels[controlPlaneLabel] = ""
	}
	return labels
}

// differences returns the entries of want that have lacks.
func differences(have, want map[string]string) map[string]any {
	changes := map[string]any{}
	for key, value := range want {
		if present, ok := have[key]; !ok || present != value {
			changes[key] = value
		}
	}
	return changes
}
