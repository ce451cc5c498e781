package store

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/pki"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// LoadPKI returns the cluster's CAs.
func LoadPKI(ctx context.Context, etcd clientv3.KV) (*pki.Cluster, error) {
	stored, err := LoadStoredPKI(ctx, etcd)
	if err != nil {
		return nil, err
	}
	return pki.OpenCluster(stored)
}

// LoadStoredPKI returns them as they are stored.
func LoadStoredPKI(ctx context.Context, etcd clientv3.KV) (*storedv1.ClusterPKI, error) {
	got, err := etcd.Get(ctx, pkiKey)
	if err != nil {
		return nil, fmt.Errorf("read the cluster's PKI: %w", err)
	}
	if len(got.Kvs) == 0 {
		return nil, errors.New("etcd holds no cluster")
	}
	var stored storedv1.ClusterPKI
	if err := proto.Unmarshal(got.Kvs[0].Value, &stored); err != nil {
		return nil, fmt.Errorf("read the cluster's PKI: %w", err)
	}
	return &stored, nil
}
