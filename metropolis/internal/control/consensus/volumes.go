package consensus

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"metropolis.local/metropolis/internal/kubernetes/localpv"
)

// volumesPrefix is where the apiserver keeps PersistentVolumes.
const volumesPrefix = "/kubernetes/persistentvolumes/"

// restoreVolumes marks every built-in volume of a backup as created. Its file may have been made, used
// and erased since, and no worker must then take it for a new one. It returns the claims on node lostID.
func restoreVolumes(ctx context.Context, etcd clientv3.KV, lostID string) (lost []string, err error) {
	stored, err := etcd.Get(ctx, volumesPrefix, clientv3.WithPrefix())
	if err != nil {
		return nil, fmt.Errorf("read the PersistentVolumes: %w", err)
	}
	codec := protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)
	for _, kv := range stored.Kvs {
		var pv corev1.PersistentVolume
		if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(kv.Value, nil, &pv); err != nil {
			return nil, fmt.Errorf("read %s: %w", kv.Key, err)
		}
		if !localpv.Is(&pv) {
			continue
		}
		if claim := localpv.Claim(&pv); claim != "" && localpv.NodeID(&pv) == lostID {
			lost = append(lost, claim)
		}
		if localpv.Created(&pv) {
			continue
		}
		metav1.SetMetaDataAnnotation(&pv.ObjectMeta, localpv.CreatedKey, "true")
		pv.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("PersistentVolume"))
		data, err := runtime.Encode(codec, &pv)
		if err == nil {
			_, err = etcd.Put(ctx, string(kv.Key), string(data))
		}
		if err != nil {
			return nil, fmt.Errorf("write %s: %w", kv.Key, err)
		}
	}
	return lost, nil
}
