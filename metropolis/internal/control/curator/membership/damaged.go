package membership

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"metropolis.local/metropolis/internal/control/curator/store"
)

// RemoveDamaged removes a node's member from etcd, if it is still that member and the others can do without it.
//
// This is the one change of members that is not the leader's, since etcd may refuse the writes that
// a leader needs. It cannot undermine one of the leader's: the member has stopped, so none counts on it.
func (m *Manager) RemoveDamaged(ctx context.Context, nodeID string, memberID uint64) error {
	ctx, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	alive := m.liveness.ProbeMembers(ctx)
	node := m.store.Node(nodeID)
	if node.GetSeat().GetMemberId() != memberID {
		return nil
	}
	if err := store.Read(m.store, func(r *store.Records) error { return CheckDeparture(r, node, alive) }); err != nil {
		return err
	}
	if _, err := m.etcd.MemberRemove(ctx, memberID); errors.Is(err, rpctypes.ErrMemberNotFound) {
		return nil
	} else if err != nil {
		return store.EtcdError(err)
	}
	m.store.RecordUpkeep(ctx, nodeID, "its etcd data is damaged, so it leaves etcd to join again")
	return nil
}
