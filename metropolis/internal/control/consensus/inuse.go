package consensus

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"metropolis.local/metropolis/internal/control/curator/store"
)

// podsPrefix is where the apiserver keeps pods.
const podsPrefix = "/kubernetes/pods/"

// Count returns how many nodes and pods this member's cluster has.
func Count(ctx context.Context) (nodes, pods int64, err error) {
	client, err := dialEtcd()
	if err != nil {
		return 0, 0, err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, monitorTimeout)
	defer cancel()
	count := func(prefix string) clientv3.Op {
		return clientv3.OpGet(prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
	}
	reply, err := client.Txn(ctx).Then(count(store.NodesPrefix), count(podsPrefix)).Commit()
	if err != nil {
		return 0, 0, fmt.Errorf("count the nodes and pods: %w", err)
	}
	return reply.Responses[0].GetResponseRange().Count, reply.Responses[1].GetResponseRange().Count, nil
}
