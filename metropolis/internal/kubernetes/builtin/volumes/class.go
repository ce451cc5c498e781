package volumes

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/metropolis/internal/kubernetes/localpv"
	"metropolis.local/metropolis/internal/trust/identity"
)

const (
	defaultClassKey = "storageclass.kubernetes.io/is-default-class"
	driverLabel     = "csi.storage.k8s.io/drivername"
)

// keepDriver declares the driver for as long as it is on, or has volumes.
func (p *pass) keepDriver(ctx context.Context) error {
	client := p.Client.StorageV1().CSIDrivers()
	needed := !p.Disabled || slices.ContainsFunc(slices.Collect(maps.Values(p.volumes)), localpv.Is)
	switch present := p.drivers[localpv.Driver] != nil; {
	case present && !needed:
		return client.Delete(ctx, localpv.Driver, metav1.DeleteOptions{})
	case needed && !present:
		_, err := client.Create(ctx, &storagev1.CSIDriver{
			ObjectMeta: metav1.ObjectMeta{Name: localpv.Driver},
			Spec: storagev1.CSIDriverSpec{
				AttachRequired:  new(false),
				StorageCapacity: new(true),
				FSGroupPolicy:   new(storagev1.FileFSGroupPolicy),
			},
		}, metav1.CreateOptions{})
		return err
	}
	return nil
}

// keepClass makes the StorageClass if it is missing. It leaves edits alone, so
// that another class can be made the default.
func (p *pass) keepClass(ctx context.Context) error {
	client := p.Client.StorageV1().StorageClasses()
	switch class := p.classes[localpv.Class]; {
	case p.Disabled && class != nil && class.Provisioner == localpv.Driver:
		return client.Delete(ctx, localpv.Class, *metav1.NewRVDeletionPrecondition(class.ResourceVersion))
	case !p.Disabled && class == nil:
		_, err := client.Create(ctx, &storagev1.StorageClass{
			ObjectMeta:           metav1.ObjectMeta{Name: localpv.Class, Annotations: map[string]string{defaultClassKey: "true"}},
			Provisioner:          localpv.Driver,
			ReclaimPolicy:        new(corev1.PersistentVolumeReclaimDelete),
			VolumeBindingMode:    new(storagev1.VolumeBindingWaitForFirstConsumer),
			AllowVolumeExpansion: new(true),
		}, metav1.CreateOptions{})
		return err
	}
	return nil
}

// keepCapacities tells the scheduler how much room each node has, once for each class.
func (p *pass) keepCapacities(ctx context.Context) error {
	client := p.Client.StorageV1().CSIStorageCapacities(metav1.NamespaceSystem)
	stale := maps.Clone(p.capacities)
	for _, want := range p.wantedCapacities() {
		key := want.Namespace + "/" + want.Name
		delete(stale, key)
		var err error
		if have := p.capacities[key]; have == nil {
			_, err = client.Create(ctx, want, metav1.CreateOptions{})
		} else if have.Capacity == nil || !have.Capacity.Equal(*want.Capacity) {
			have = have.DeepCopy()
			have.Capacity = want.Capacity
			_, err = client.Update(ctx, have, metav1.UpdateOptions{})
		}
		if !informercache.WrittenOrOvertaken(err) {
			return err
		}
	}
	for _, have := range stale {
		if err := client.Delete(ctx, have.Name, *metav1.NewRVDeletionPrecondition(have.ResourceVersion)); !informercache.WrittenOrOvertaken(err) {
			return err
		}
	}
	return nil
}

func (p *pass) wantedCapacities() (wanted []*storagev1.CSIStorageCapacity) {
	for _, class := range p.classes {
		if p.Disabled || class.Provisioner != localpv.Driver {
			continue
		}
		for id := range p.reports {
			digest := sha256.Sum256([]byte(id + "/" + class.Name))
			wanted = append(wanted, &storagev1.CSIStorageCapacity{
				ObjectMeta: metav1.ObjectMeta{
					Namespace: metav1.NamespaceSystem,
					Name:      fmt.Sprintf("metropolis-%x", digest[:12]),
					Labels:    map[string]string{driverLabel: localpv.Driver},
				},
				StorageClassName: class.Name,
				NodeTopology:     &metav1.LabelSelector{MatchLabels: map[string]string{identity.NodeIDLabel: id}},
				Capacity:         quantity(max(0, p.room[id])),
			})
		}
	}
	return wanted
}
