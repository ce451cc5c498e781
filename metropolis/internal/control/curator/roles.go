package curator

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/control/curator/membership"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) UpdateNodeRoles(ctx context.Context, request *pb.UpdateNodeRolesRequest) (*pb.UpdateNodeRolesResponse, error) {
	// A member holds every key.
	if request.ConsensusMember != nil || request.KubernetesController != nil {
		if err := s.store.Admitted.Get().Check(rpc.CallerOf(ctx), pb.Permission_PERMISSION_ADMIN); err != nil {
			return nil, err
		}
	}
	if request.GetConsensusMember() {
		if err := s.maintenance.CheckRoomForData(ctx, request.GetNode()); err != nil {
			return nil, err
		}
	}
	var alive map[string]bool
	if request.ConsensusMember != nil && !request.GetConsensusMember() {
		alive = s.liveness.ProbeMembers(ctx)
	}
	var response pb.UpdateNodeRolesResponse
	return &response, s.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		node, err := r.Select(request.GetNode())
		if err != nil {
			return err
		}
		if node.Roles == nil {
			node.Roles = &pb.Roles{}
		}
		setRole(&node.Roles.ConsensusMember, request.ConsensusMember)
		setRole(&node.Roles.KubernetesController, request.KubernetesController)
		setRole(&node.Roles.KubernetesWorker, request.KubernetesWorker)
		response.Node = r.Describe(node)
		if proto.Equal(node, r.Nodes[node.GetId()]) {
			return nil
		}
		if err := membership.CheckRoles(r, node, alive); err != nil || request.GetDryRun() {
			return err
		}
		b.PutNode(node)
		return nil
	})
}

func setRole[Role any](role **Role, hold *bool) {
	switch {
	case hold == nil:
	case !*hold:
		*role = nil
	case *role == nil:
		*role = new(Role)
	}
}

// ReplaceSeat is how a member with damaged data starts over. It cannot do so under its old member ID: having
// forgotten its votes, it could undo an acknowledged write.
func (s *server) ReplaceSeat(ctx context.Context, request *pb.ReplaceSeatRequest) (*pb.ReplaceSeatResponse, error) {
	if request.GetMemberId() == 0 {
		return nil, status.Error(codes.InvalidArgument, "the request has no member ID")
	}
	if err := s.membership.RemoveDamaged(ctx, rpc.CallerOf(ctx).ID, request.GetMemberId()); err != nil {
		return nil, err
	}
	return &pb.ReplaceSeatResponse{}, s.store.Wake(ctx)
}
