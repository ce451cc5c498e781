package curator

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/pki"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// format is the version of the records that this build writes, and the newest that it reads.
const format = 1

// The curator's keys in etcd. A key that ends in a slash is followed by an ID.
const (
	pkiKey    = "/curator/pki"    // storedv1.ClusterPKI
	leaderKey = "/curator/leader" // the leader's node ID, on its lease

	recordsPrefix = "/curator/records/"
	clusterKey    = recordsPrefix + "cluster"     // storedv1.Cluster
	updateKey     = recordsPrefix + "update"      // pb.Update
	nodeKey       = recordsPrefix + "nodes/"      // pb.Node, without its status
	statusKey     = recordsPrefix + "statuses/"   // pb.NodeStatus
	tombstoneKey  = recordsPrefix + "tombstones/" // storedv1.Tombstone
	ticketKey     = recordsPrefix + "tickets/"    // storedv1.Ticket
	userKey       = recordsPrefix + "users/"      // storedv1.User
	// A name takes the place of the ID.
	invitationKey = recordsPrefix + "invitations/" // storedv1.Invitation
	revokedKey    = recordsPrefix + "revoked/"     // storedv1.Tombstone
	// A generation takes the place of the ID.
	pastSettingsKey = recordsPrefix + "past-settings/" // pb.PastSettings

	// Every write touches changedKey, so its revision is that of the records as a whole. etcd's own
	// revision also moves with Kubernetes' writes, which the cache never sees.
	changedKey = recordsPrefix + "changed"
	// Every write but a status touches editedKey, and is conditional on it. That makes edits serial.
	editedKey = recordsPrefix + "edited"
)

// batch collects the writes of one transaction.
type batch struct {
	ops []clientv3.Op
	err error
}

func (b *batch) put(key string, m proto.Message) {
	data, err := proto.Marshal(m)
	b.ops, b.err = append(b.ops, clientv3.OpPut(key, string(data))), errors.Join(b.err, err)
}

func (b *batch) delete(key string) { b.ops = append(b.ops, clientv3.OpDelete(key)) }

func (b *batch) touch(key string) { b.ops = append(b.ops, clientv3.OpPut(key, "")) }

func loadPKI(ctx context.Context, etcd clientv3.KV) (*pki.Cluster, error) {
	stored, err := loadStoredPKI(ctx, etcd)
	if err != nil {
		return nil, err
	}
	return pki.OpenCluster(stored)
}

func loadStoredPKI(ctx context.Context, etcd clientv3.KV) (*storedv1.ClusterPKI, error) {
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
