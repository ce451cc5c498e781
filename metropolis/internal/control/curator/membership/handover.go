package membership

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/pkg/supervisor"
)

// HandOver is the service of a member on its way out. Only etcd's leader can name a successor, and
// if it were removed without one, writes would stop for an election.
func (m *Manager) HandOver(ctx context.Context, _ struct{}) error {
	supervisor.Healthy(ctx)
	// etcd drops writes during a handover, and a controller that stops must release its leases.
	if _, err := m.store.Revision.Await(ctx, func(int64) bool {
		return store.Read(m.store, func(r *store.Records) bool { return r.Statuses[m.nodeID].GetRunning().GetKubernetesController() == nil })
	}); err != nil {
		return err
	}
	for tick := time.Tick(memberPoll); ; {
		if err := m.moveRaftLeader(ctx); err != nil && !errors.Is(err, rpctypes.ErrNotLeader) {
			return fmt.Errorf("hand over etcd's leadership: %w", err)
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (m *Manager) moveRaftLeader(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	// A move to itself asks whether this member leads. Status would make etcd panic once it is removed.
	own := m.store.Node(m.nodeID).GetSeat()
	if own == nil {
		return nil
	}
	if _, err := m.etcd.MoveLeader(ctx, own.GetMemberId()); err != nil {
		return err
	}
	for id := range m.liveness.ProbeMembers(ctx) {
		if node := m.store.Node(id); store.IsVoter(node) && store.ShouldBeMember(node) {
			_, err := m.etcd.MoveLeader(ctx, node.GetSeat().GetMemberId())
			return err
		}
	}
	return errors.New("no member that stays is alive")
}
