// Package localpv says what the PersistentVolume of a built-in volume looks like. Package volumes acts on
// these objects, and a restore and metroctl read and make them too.
package localpv

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/volume"

	"metropolis.local/metropolis/internal/trust/identity"
)

const (
	// Driver is the name of the CSI driver, and of the provisioner in a StorageClass.
	Driver = "volumes.metropolis.local"
	// Class is the name of the built-in StorageClass.
	Class = "local"
	// CreatedKey is the annotation of a PersistentVolume whose file has been made.
	CreatedKey = Driver + "/created"
	// Finalizer keeps a PersistentVolume until its node has acted on its reclaim policy.
	Finalizer = Driver + "/reclaim"
)

// New returns a PersistentVolume for the file of that name on a node. What follows from its claim is left unset.
func New(name, nodeID string, size int64) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        name,
			Labels:      map[string]string{identity.NodeIDLabel: nodeID},
			Annotations: map[string]string{volume.AnnDynamicallyProvisioned: Driver},
			Finalizers:  []string{Finalizer},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:               corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(size, resource.BinarySI)},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: Driver, VolumeHandle: name}},
			// By ID, since a node that takes over the name does not have the data.
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: identity.NodeIDLabel, Operator: corev1.NodeSelectorOpIn, Values: []string{nodeID}}},
			}}}},
		},
	}
}

// Is reports whether pv is that of a built-in volume.
func Is(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == Driver && pv.Spec.CSI.VolumeHandle == pv.Name
}

// Doomed reports whether the volume's node is to erase it.
func Doomed(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

// Created reports whether the volume's file has been made, and so must exist.
func Created(pv *corev1.PersistentVolume) bool {
	return metav1.HasAnnotation(pv.ObjectMeta, CreatedKey)
}

// NodeID returns that of the volume's node.
func NodeID(pv *corev1.PersistentVolume) string { return pv.Labels[identity.NodeIDLabel] }

// Claim returns NAMESPACE/NAME of the claim that the volume has or had, or nothing.
func Claim(pv *corev1.PersistentVolume) string {
	if pv.Spec.ClaimRef == nil {
		return ""
	}
	return pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name
}
