package confine

import (
	"errors"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-helpers/storage/volume"
)

// claimsOf returns the claims that an object is, or that a controller will make for it.
func claimsOf(object runtime.Object) (claims []*corev1.PersistentVolumeClaim) {
	switch object := object.(type) {
	case *corev1.PersistentVolumeClaim:
		claims = append(claims, object)
	case *appsv1.StatefulSet:
		for _, claim := range object.Spec.VolumeClaimTemplates {
			claims = append(claims, &claim)
		}
	}
	if _, spec := podOf(object); spec != nil {
		for _, v := range spec.Volumes {
			if v.Ephemeral != nil && v.Ephemeral.VolumeClaimTemplate != nil {
				claims = append(claims, &corev1.PersistentVolumeClaim{ObjectMeta: v.Ephemeral.VolumeClaimTemplate.ObjectMeta, Spec: v.Ephemeral.VolumeClaimTemplate.Spec})
			}
		}
	}
	return claims
}

// checkClaim lets through only a claim that a provisioner will serve. Any other could be bound to
// a path on a node, now or once an admin offers one.
func (s *survey) checkClaim(claim *corev1.PersistentVolumeClaim) error {
	if claim.Spec.VolumeName != "" {
		return errors.New("only an admin may name a claim's volume")
	}
	name, named := volume.GetPersistentVolumeClaimClass(claim), volume.PersistentVolumeClaimHasClass(claim)
	candidates, provisioned := map[string]bool{}, true
	for _, object := range s.classes.List() {
		if class := object.(*storagev1.StorageClass); named && class.Name == name || !named && isDefault(class) {
			candidates[class.Name] = true
			provisioned = provisioned && class.Provisioner != volume.NotSupportedProvisioner
		}
	}
	if len(candidates) == 0 || !provisioned {
		return errors.New("an operator's claim needs a StorageClass that has a provisioner: see `kubectl get storageclasses`")
	}
	for _, object := range indexed(s.volumes, noNamespace) {
		if spare := object.(*corev1.PersistentVolume); candidates[volume.GetPersistentVolumeClass(spare)] {
			return fmt.Errorf("the claim could be bound to PersistentVolume %s, which is a path on a node: ask an admin", spare.Name)
		}
	}
	return nil
}

func isDefault(class *storagev1.StorageClass) bool {
	return class.Annotations["storageclass.kubernetes.io/is-default-class"] == "true" ||
		class.Annotations["storageclass.beta.kubernetes.io/is-default-class"] == "true"
}
