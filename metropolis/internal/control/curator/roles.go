package curator

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/curator/operations"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) UpdateNodeRoles(ctx context.Context, request *pb.UpdateNodeRolesRequest) (*pb.UpdateNodeRolesResponse, error) {
	// A member holds every key.
	if request.ConsensusMember != nil || request.KubernetesController != nil {
		if err := s.require(ctx, pb.Permission_PERMISSION_ADMIN); err != nil {
			return nil, err
		}
	}
	if request.GetConsensusMember() {
		if err := s.maintenance.CheckRoomForData(ctx, request.GetNode()); err != nil {
			return nil, err
		}
	}
	node, op, err := s.operations.Apply(ctx, operations.Change{
		Require: func(need pb.Permission) error { return s.require(ctx, need) },
		User:    rpc.CallerOf(ctx).Name, Node: request.GetNode(), Add: rolesSetTo(request, true), Remove: rolesSetTo(request, false),
		Drain: request.GetDrain(), DryRun: request.GetDryRun(),
	})
	return &pb.UpdateNodeRolesResponse{Node: node, Operation: op}, err
}

func rolesSetTo(request *pb.UpdateNodeRolesRequest, value bool) *pb.Roles {
	return &pb.Roles{
		ConsensusMember:      roleIf[pb.Roles_ConsensusMember](request.ConsensusMember, value),
		KubernetesController: roleIf[pb.Roles_KubernetesController](request.KubernetesController, value),
		KubernetesWorker:     roleIf[pb.Roles_KubernetesWorker](request.KubernetesWorker, value),
	}
}

func roleIf[Role any](field *bool, value bool) *Role {
	if field != nil && *field == value {
		return new(Role)
	}
	return nil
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
