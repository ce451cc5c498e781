package curator

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

// ReplaceSeat is how a member with damaged data starts over. It cannot do so in its old seat: having
// forgotten its votes, it could undo an acknowledged write.
func (s *server) ReplaceSeat(ctx context.Context, request *pb.ReplaceSeatRequest) (*pb.ReplaceSeatResponse, error) {
	if request.GetMemberId() == 0 {
		return nil, status.Error(codes.InvalidArgument, "name the seat to replace")
	}
	if err := s.unseat(ctx, rpc.CallerOf(ctx).ID, request.GetMemberId()); err != nil {
		return nil, err
	}
	return &pb.ReplaceSeatResponse{}, s.store.wake(ctx)
}

// unseat removes a node's member from etcd, if it still has that seat and the others can do without it.
//
// This is the one change of members that is not the leader's, since etcd may refuse the writes that
// a leader needs. It cannot undermine one of the leader's: the member has stopped, so none counts on it.
func (s *server) unseat(ctx context.Context, nodeID string, memberID uint64) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	alive := s.callRoll(ctx)
	node := s.store.node(nodeID)
	if node.GetSeat().GetMemberId() != memberID {
		return nil
	}
	if err := read(s.store, func(r *records) error { return r.checkDeparture(node, alive) }); err != nil {
		return err
	}
	if _, err := s.etcd.MemberRemove(ctx, memberID); errors.Is(err, rpctypes.ErrMemberNotFound) {
		return nil
	} else if err != nil {
		return etcdError(err)
	}
	s.recordUpkeep(ctx, nodeID, "its etcd data is damaged, so it leaves etcd to join again")
	return nil
}
