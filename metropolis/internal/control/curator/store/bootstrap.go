package store

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/identity"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// FirstEpoch is that of a cluster which has never been recovered or restored.
const FirstEpoch = 1

// Bootstrap writes a new cluster's first records, unless etcd has them already.
func Bootstrap(ctx context.Context, etcd clientv3.KV, founding *storedv1.Founding) error {
	cluster := proto.CloneOf(founding.GetCluster())
	cluster.Format, cluster.Epoch = format, FirstEpoch
	node := proto.CloneOf(founding.GetNode())
	node.Status = nil

	var b Batch
	b.PutPKI(founding.GetPki())
	b.PutCluster(cluster)
	b.PutNode(node)
	b.PutStatus(node.GetId(), founding.GetNode().GetStatus())
	b.PutUser(identity.KeyID(founding.GetOwnerPublicKey()), &storedv1.User{Name: identity.Owner, Role: pb.UserRole_USER_ROLE_ADMIN})
	b.touch(editedKey)
	b.touch(changedKey)
	if b.err != nil {
		return b.err
	}
	_, err := etcd.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(clusterKey), "=", 0)).Then(b.ops...).Commit()
	if err != nil {
		return fmt.Errorf("write the cluster's first records: %w", err)
	}
	return nil
}
