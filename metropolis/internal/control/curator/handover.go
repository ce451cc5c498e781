package curator

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"metropolis.local/pkg/supervisor"
)

func (s *server) raftStatus(ctx context.Context) (*clientv3.StatusResponse, error) {
	return s.etcd.Status(ctx, s.etcd.Endpoints()[0])
}

// handOver is the service of a member on its way out. Only etcd's leader can name a successor, and
// if it were removed without one, writes would stop for an election.
func (s *server) handOver(ctx context.Context, _ struct{}) error {
	supervisor.Healthy(ctx)
	// etcd drops writes during a handover, and a controller that stops must release its leases.
	if _, err := s.store.revision.Await(ctx, func(int64) bool {
		return read(s.store, func(r *records) bool { return r.statuses[s.nodeID].GetRunning().GetKubernetesController() == nil })
	}); err != nil {
		return err
	}
	for tick := time.Tick(memberPoll); ; {
		if err := s.moveRaftLeader(ctx); err != nil && !errors.Is(err, rpctypes.ErrNotLeader) {
			return fmt.Errorf("hand over etcd's leadership: %w", err)
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *server) moveRaftLeader(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	// A move to itself asks whether this member leads. Status would make etcd panic once it is removed.
	own := s.store.node(s.nodeID).GetSeat()
	if own == nil {
		return nil
	}
	if _, err := s.etcd.MoveLeader(ctx, own.GetMemberId()); err != nil {
		return err
	}
	for id := range s.callRoll(ctx) {
		if node := s.store.node(id); isVoter(node) && wantsSeat(node) {
			_, err := s.etcd.MoveLeader(ctx, node.GetSeat().GetMemberId())
			return err
		}
	}
	return errors.New("no member that stays is alive")
}
