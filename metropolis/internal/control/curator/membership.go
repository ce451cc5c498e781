package curator

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// memberPoll paces what etcd has no event for: a learner catching up, a connection settling, a
// change of raft leader.
const memberPoll = 300 * time.Millisecond

// PeerURL is how etcd knows a node. The host name is the node's ID, so a new address changes
// nothing in etcd, and a member can always be traced to its node.
func PeerURL(nodeID string) string { return "https://" + ports.On(nodeID, ports.EtcdPeer) }

// membership is the leader's work of making etcd's members the nodes that should be members.
//
// It keeps no state. Each round reads etcd's member list, copies it to the nodes' seats, and makes
// at most one change, so a new leader resumes wherever the last one died.
type membership struct {
	*server
	term clientv3.Cmp
}

func (m *membership) converge(ctx context.Context) error {
	supervisor.Healthy(ctx)
	return m.store.atEachChange(ctx, func() (time.Duration, error) {
		if unfinished, err := m.round(ctx); err != nil || !unfinished {
			return 0, err
		}
		return memberPoll, nil
	})
}

// round makes the first change that can be made, and reports whether there was any to make.
// One that is held up, such as the promotion of a dead learner, does not hold up the others.
func (m *membership) round(ctx context.Context) (unfinished bool, err error) {
	seats, err := m.listSeats(ctx)
	if err != nil {
		return false, err
	}
	if err := m.recordSeats(ctx, seats); err != nil {
		return false, err
	}
	steps := read(m.store, func(r *records) []step { return plan(r, seats) })
	var obstacles []string
	for _, step := range steps {
		err := m.take(ctx, step, seats)
		if errors.Is(err, errDeposed) {
			return false, err
		}
		if err == nil {
			supervisor.Log(ctx).Info("changed etcd's members", zap.Stringer("step", step))
			err = m.recordChange(ctx)
			m.recordEvent(ctx, &pb.Event{Kind: pb.EventKind_EVENT_KIND_MEMBERSHIP, NodeId: step.nodeID, Message: step.outcome()})
			return true, err
		}
		obstacles = append(obstacles, fmt.Sprintf("cannot yet %s: %v", step, err))
	}
	supervisor.Note(ctx, strings.Join(obstacles, "; "))
	return len(steps) > 0, nil
}

// listSeats returns etcd's members by node ID.
func (s *server) listSeats(ctx context.Context) (map[string]*pb.Seat, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	list, err := s.etcd.MemberList(ctx)
	if err != nil {
		return nil, fmt.Errorf("list etcd's members: %w", err)
	}
	seats := map[string]*pb.Seat{}
	for _, member := range list.Members {
		peer, err := url.Parse(member.PeerURLs[0])
		if err != nil {
			return nil, fmt.Errorf("etcd member %x: %w", member.ID, err)
		}
		seats[peer.Hostname()] = &pb.Seat{MemberId: member.ID, Learner: member.IsLearner}
	}
	return seats, nil
}

func (m *membership) recordChange(ctx context.Context) error {
	seats, err := m.listSeats(ctx)
	if err != nil {
		return err
	}
	return m.recordSeats(ctx, seats)
}

// recordSeats tells the nodes what etcd has committed, and completes the deletion of those that
// waited for it.
func (m *membership) recordSeats(ctx context.Context, seats map[string]*pb.Seat) error {
	return m.store.edit(ctx, func(r *records, b *batch) error {
		for id, node := range r.nodes {
			switch seat := seats[id]; {
			case seat == nil && node.GetState() == pb.NodeState_NODE_STATE_LEAVING:
				bury(b, node)
			case (seat != nil || node.GetSeat() != nil) && !proto.Equal(seat, node.GetSeat()):
				node = proto.CloneOf(node)
				node.Seat = seat
				b.put(nodeKey+id, node)
			}
		}
		return nil
	}, m.term)
}

// bury deletes a node for good. That frees its name and its pod range.
func bury(b *batch, node *pb.Node) {
	b.delete(nodeKey + node.GetId())
	b.delete(statusKey + node.GetId())
	b.put(tombstoneKey+node.GetId(), &storedv1.Tombstone{Name: node.GetName()})
}

func (m *membership) take(ctx context.Context, step step, seats map[string]*pb.Seat) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	var err error
	switch step.action {
	case promote:
		err = m.checkPromotion(ctx, step)
	case removeVoter:
		err = m.checkRemoval(ctx, step, seats)
	case addLearner, removeLearner:
	}
	if err != nil {
		return err
	}

	// A change of members cannot be part of a transaction, so this check is as close as a fence can
	// get. Behind it, etcd applies one change at a time and has a quorum check of its own.
	if held, err := m.etcd.Txn(ctx).If(m.term).Commit(); err != nil {
		return err
	} else if !held.Succeeded {
		return errDeposed
	}
	switch step.action {
	case addLearner:
		_, err = m.etcd.MemberAddAsLearner(ctx, []string{PeerURL(step.nodeID)})
	case promote:
		_, err = m.etcd.MemberPromote(ctx, step.memberID)
	case removeLearner, removeVoter:
		_, err = m.etcd.MemberRemove(ctx, step.memberID)
	}
	return err
}

// checkPromotion adds to etcd's own check, which is only that the learner's log has caught up.
// It would give a vote to one that has since died, or that can call out but not be called.
func (m *membership) checkPromotion(ctx context.Context, step step) error {
	if _, age := m.heartbeats.health(step.nodeID); age == nil || age.AsDuration() > 3*rpc.HeartbeatInterval {
		return errors.New("its node is silent")
	}
	dialer := net.Dialer{Timeout: time.Second}
	conn, err := dialer.DialContext(ctx, "tcp", ports.On(step.status.GetExternalAddress(), ports.EtcdPeer))
	if err != nil {
		return fmt.Errorf("its peer port is unreachable: %w", err)
	}
	return conn.Close()
}

func (m *membership) checkRemoval(ctx context.Context, step step, seats map[string]*pb.Seat) error {
	alive := m.callRoll(ctx)
	var staying []string
	for id, seat := range seats {
		if id != step.nodeID && !seat.GetLearner() {
			staying = append(staying, id)
		}
	}
	if spareMembers(staying, alive) < 0 {
		return errors.New("the other members would have no quorum")
	}
	if !alive[step.nodeID] {
		return nil
	}
	if step.status.GetRunning().GetKubernetesController() != nil {
		return errors.New("its controller is still stopping")
	}
	raft, err := m.raftStatus(ctx)
	if err == nil && raft.Leader == step.memberID {
		return errors.New("it is still handing over etcd's leadership")
	}
	return err
}
