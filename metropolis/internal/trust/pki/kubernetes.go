package pki

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

const kubernetesKey = "/kubernetes-pki/authorities"

// Kubernetes holds the authorities and shared keys of Kubernetes.
type Kubernetes struct {
	identity, aggregation, kubeletServing *Authority
	stored                                *storedv1.KubernetesPKI
}

// EnsureKubernetes returns the Kubernetes PKI from etcd, and creates it if there is none.
// Callers that race all get the same one.
func EnsureKubernetes(ctx context.Context, etcd clientv3.KV) (*Kubernetes, error) {
	// Read first: over its quota, etcd refuses a transaction with a Put in either branch.
	got, err := etcd.Get(ctx, kubernetesKey)
	if err != nil {
		return nil, fmt.Errorf("read the Kubernetes PKI: %w", err)
	}
	if len(got.Kvs) == 1 {
		return openKubernetes(got.Kvs[0].Value)
	}

	candidate, err := newKubernetes()
	if err != nil {
		return nil, err
	}
	result, err := etcd.Txn(ctx).
		If(clientv3.Compare(clientv3.CreateRevision(kubernetesKey), "=", 0)).
		Then(clientv3.OpPut(kubernetesKey, string(candidate))).
		Else(clientv3.OpGet(kubernetesKey)).
		Commit()
	if err != nil {
		return nil, fmt.Errorf("create the Kubernetes PKI: %w", err)
	}
	if result.Succeeded {
		return openKubernetes(candidate)
	}
	return openKubernetes(result.Responses[0].GetResponseRange().Kvs[0].Value)
}

func newKubernetes() ([]byte, error) {
	var stored storedv1.KubernetesPKI
	var errs [4]error
	stored.Identity, errs[0] = newAuthority("Kubernetes identity")
	stored.Aggregation, errs[1] = newAuthority("Kubernetes aggregation")
	stored.KubeletServing, errs[2] = newAuthority("kubelet serving")
	_, stored.ServiceAccountKey, errs[3] = newKey()
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return proto.Marshal(&stored)
}

func openKubernetes(data []byte) (*Kubernetes, error) {
	k := &Kubernetes{stored: &storedv1.KubernetesPKI{}}
	if err := proto.Unmarshal(data, k.stored); err != nil {
		return nil, fmt.Errorf("read the Kubernetes PKI: %w", err)
	}
	var errs [3]error
	k.identity, errs[0] = openAuthority(k.stored.GetIdentity())
	k.aggregation, errs[1] = openAuthority(k.stored.GetAggregation())
	k.kubeletServing, errs[2] = openAuthority(k.stored.GetKubeletServing())
	return k, errors.Join(errs[:]...)
}

// Authorities returns the CAs' certificates, which are no secret.
func (k *Kubernetes) Authorities() *pb.KubernetesAuthorities {
	return &pb.KubernetesAuthorities{
		Identity:       k.identity.Certificate.Raw,
		Aggregation:    k.aggregation.Certificate.Raw,
		KubeletServing: k.kubeletServing.Certificate.Raw,
	}
}

// ControllerKeys returns the secrets that every controller needs.
func (k *Kubernetes) ControllerKeys() *pb.GetKubernetesKeysResponse {
	return &pb.GetKubernetesKeysResponse{
		ServiceAccountKey:    k.stored.GetServiceAccountKey(),
		IdentityAuthorityKey: k.stored.GetIdentity().GetKey(),
	}
}
