package curator

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/config"
	pb "metropolis.local/proto/metropolis/v1"
)

// checkQuota refuses to raise etcd.quota past what a member has room for. One that was larger from
// the start may stay, since each member keeps within its own partition anyway.
func (r *records) checkQuota(settings *pb.ClusterSettings) error {
	quota := settings.GetEtcd().GetQuotaBytes()
	if quota <= r.cluster.GetSettings().GetEtcd().GetQuotaBytes() {
		return nil
	}
	for id, node := range r.nodes {
		if limit := r.statuses[id].GetMaxEtcdQuotaBytes(); wantsSeat(node) && limit != 0 && quota > limit {
			return errNoRoomForQuota(node.GetName(), limit)
		}
	}
	return nil
}

func errNoRoomForQuota(name string, limit int64) error {
	return status.Errorf(codes.FailedPrecondition,
		"etcd.quota: the state partition of %s has room for at most %dMi: for more, move its control roles to a larger disk", name, limit>>20)
}

// checkRoomForData refuses a new member that etcd's data would fill, which would stop the writes of all.
func (s *server) checkRoomForData(ctx context.Context, selector *pb.NodeSelector) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	raft, err := s.raftStatus(ctx)
	if err != nil {
		return etcdError(err)
	}
	return read(s.store, func(r *records) error {
		node, err := r.selected(selector)
		if limit := r.statuses[node.GetId()].GetMaxEtcdQuotaBytes(); limit != 0 && !wantsSeat(node) && config.Crowded(raft.DbSize, limit) {
			return status.Errorf(codes.FailedPrecondition,
				"etcd takes %d MiB, and the state partition of %s has room for a quota of only %d: run `metroctl cluster repair`, or use a larger disk",
				raft.DbSize>>20, node.GetName(), limit>>20)
		}
		return err
	})
}
