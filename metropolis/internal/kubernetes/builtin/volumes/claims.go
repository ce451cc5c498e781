package volumes

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/volume"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/metropolis/internal/kubernetes/localpv"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/supervisor"
)

// maxSize is beyond any disk, and keeps sums of sizes from overflowing.
const maxSize = 1 << 56

const fsTypeKey = "csi.storage.k8s.io/fstype"

// serve gives a claim its volume, or the greater size that it asks for.
func (p *pass) serve(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if claim.DeletionTimestamp != nil {
		return nil
	}
	if pv := p.volumes[claim.Spec.VolumeName]; pv != nil && localpv.Is(pv) && claim.Status.Phase == corev1.ClaimBound {
		return p.expand(ctx, claim, pv)
	}
	if claim.Spec.VolumeName != "" || claim.Spec.StorageClassName == nil || p.volumes[volumeName(claim)] != nil {
		return nil
	}
	class := p.classes[*claim.Spec.StorageClassName]
	if class == nil || class.Provisioner != localpv.Driver {
		return nil
	}
	if cause := p.objection(claim, class); cause != "" {
		p.warn(ctx, claim, "ProvisioningFailed", cause)
		return nil
	}
	// The binder sets this once it has found no existing volume to suit.
	if claim.Annotations[volume.AnnStorageProvisioner] != localpv.Driver {
		return nil
	}
	if mode := class.VolumeBindingMode; mode == nil || *mode == storagev1.VolumeBindingImmediate {
		return p.provisionAnywhere(ctx, claim, class)
	}
	if claim.Annotations[volume.AnnSelectedNode] == "" {
		return nil
	}
	return p.provisionOnSelected(ctx, claim, class)
}

func volumeName(claim *corev1.PersistentVolumeClaim) string { return "pvc-" + string(claim.UID) }

// wantedSize is what a claim asks for, in whole mebibytes.
func wantedSize(claim *corev1.PersistentVolumeClaim) int64 {
	request := claim.Spec.Resources.Requests.Storage()
	if request.CmpInt64(maxSize) > 0 {
		return maxSize
	}
	return max(minSize, (request.Value()+mib-1)/mib*mib)
}

// objection says why no node could serve a claim.
func (p *pass) objection(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) string {
	switch {
	case p.Disabled:
		return "the built-in volumes are turned off in the cluster's settings"
	case len(class.Parameters) > 0 && !maps.Equal(class.Parameters, map[string]string{fsTypeKey: "ext4"}):
		return "the only parameter that the StorageClass can have is " + fsTypeKey + ": ext4"
	case slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteMany), slices.Contains(claim.Spec.AccessModes, corev1.ReadOnlyMany):
		return "a local volume is on one node: ask for ReadWriteOnce or ReadWriteOncePod"
	case claim.Spec.DataSource != nil || claim.Spec.DataSourceRef != nil:
		return "a local volume starts empty, and cannot have a data source"
	case claim.Spec.Selector != nil:
		return "a claim with a selector can only bind to a volume that exists"
	}
	return ""
}

// provisionAnywhere takes the node with the most room, of those that the class allows and that accept pods.
func (p *pass) provisionAnywhere(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) error {
	var best string
	for _, name := range slices.Sorted(maps.Keys(p.nodes)) {
		node := p.nodes[name]
		if id := node.Labels[identity.NodeIDLabel]; p.room[id] > p.room[best] && !node.Spec.Unschedulable && allows(class, node) {
			best = id
		}
	}
	if size := wantedSize(claim); best == "" || size > p.room[best] {
		p.warn(ctx, claim, "ProvisioningFailed", fmt.Sprintf("no node that the StorageClass allows has room for a volume of %s", quantity(size)))
		return nil
	}
	return p.provision(ctx, claim, class, best)
}

func allows(class *storagev1.StorageClass, node *corev1.Node) bool {
	return len(class.AllowedTopologies) == 0 || slices.ContainsFunc(class.AllowedTopologies, func(term corev1.TopologySelectorTerm) bool {
		return !slices.ContainsFunc(term.MatchLabelExpressions, func(want corev1.TopologySelectorLabelRequirement) bool {
			return !slices.Contains(want.Values, node.Labels[want.Key])
		})
	})
}

func (p *pass) provisionOnSelected(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) error {
	name, size := claim.Annotations[volume.AnnSelectedNode], wantedSize(claim)
	var id string
	if node := p.nodes[name]; node != nil {
		id = node.Labels[identity.NodeIDLabel]
	}
	if size > p.room[id] {
		p.warn(ctx, claim, "ProvisioningFailed", fmt.Sprintf("node %s has no room for a volume of %s", name, quantity(size)))
		// This has the scheduler choose again.
		claim = claim.DeepCopy()
		delete(claim.Annotations, volume.AnnSelectedNode)
		_, err := p.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
		return err
	}
	return p.provision(ctx, claim, class, id)
}

func (p *pass) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, nodeID string) error {
	p.room[nodeID] -= wantedSize(claim)
	_, err := p.Client.CoreV1().PersistentVolumes().Create(ctx, newVolume(claim, class, nodeID), metav1.CreateOptions{})
	return err
}

func newVolume(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, nodeID string) *corev1.PersistentVolume {
	pv := localpv.New(volumeName(claim), nodeID, wantedSize(claim))
	pv.Spec.AccessModes, pv.Spec.VolumeMode, pv.Spec.ClaimRef = claim.Spec.AccessModes, claim.Spec.VolumeMode, new(referenceTo(claim))
	pv.Spec.StorageClassName, pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.MountOptions = class.Name, *class.ReclaimPolicy, class.MountOptions
	return pv
}

func referenceTo(claim *corev1.PersistentVolumeClaim) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
}

// warn records an event on a claim. Its name follows from its text, so it is
// there once, however many controllers and passes say it.
func (p *pass) warn(ctx context.Context, claim *corev1.PersistentVolumeClaim, reason, message string) {
	digest, now := sha256.Sum256([]byte(message)), metav1.Now()
	_, err := p.Client.CoreV1().Events(claim.Namespace).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("%s.%x", volumeName(claim), digest[:8])},
		InvolvedObject: referenceTo(claim),
		Source:         corev1.EventSource{Component: localpv.Driver},
		Type:           corev1.EventTypeWarning, Reason: reason, Message: message,
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	if !informercache.WrittenOrOvertaken(err) {
		supervisor.Log(ctx).Warn("cannot record an event", zap.String("event", message), zap.Error(err))
	}
}
