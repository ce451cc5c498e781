package maintenance

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

// CheckQuota refuses to raise etcd.quota past what a member has room for. One that was larger from
// the start may stay, since each member keeps within its own partition anyway.
func CheckQuota(r *store.Records, settings *pb.ClusterSettings) error {
	quota := settings.GetEtcd().GetQuotaBytes()
	if quota <= r.Cluster.GetSettings().GetEtcd().GetQuotaBytes() {
		return nil
	}
	for id, node := range r.Nodes {
		if limit := r.Statuses[id].GetMaxEtcdQuotaBytes(); store.ShouldBeMember(node) && limit != 0 && quota > limit {
			return errNoRoomForQuota(node.GetName(), limit)
		}
	}
	return nil
}

func errNoRoomForQuota(name string, limit int64) error {
	return status.Errorf(codes.FailedPrecondition,
		"etcd.quota: the state partition of %s has room for at most %dMi: for more, move its control roles to a larger disk", name, limit>>20)
}

// CheckRoomForData refuses a new member that etcd's data would fill, which would stop the writes of all.
func (m *Maintainer) CheckRoomForData(ctx context.Context, selector *pb.NodeSelector) error {
	ctx, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	raft, err := m.store.RaftStatus(ctx)
	if err != nil {
		return store.EtcdError(err)
	}
	return store.Read(m.store, func(r *store.Records) error {
		node, err := r.Select(selector)
		if limit := r.Statuses[node.GetId()].GetMaxEtcdQuotaBytes(); limit != 0 && !store.ShouldBeMember(node) && config.Crowded(raft.DbSize, limit) {
			return status.Errorf(codes.FailedPrecondition,
				"etcd takes %d MiB, and the state partition of %s has room for a quota of only %d: run `metroctl cluster repair`, or use a larger disk",
				raft.DbSize>>20, node.GetName(), limit>>20)
		}
		return err
	})
}
