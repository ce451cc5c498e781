package curator

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/curator/operations"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/kubernetes/taints"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) UpdateNodeTaints(ctx context.Context, request *pb.UpdateNodeTaintsRequest) (*pb.UpdateNodeTaintsResponse, error) {
	var response pb.UpdateNodeTaintsResponse
	return &response, s.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		node, err := r.Select(request.GetNode())
		if err != nil {
			return err
		}
		next, err := taints.Edit(node.GetTaints(), request.GetSet(), request.GetRemove())
		if err != nil {
			return status.Error(codes.InvalidArgument, err.Error())
		}
		if !slices.Equal(next, node.GetTaints()) {
			if err := checkMembersKnow(r, "taints"); err != nil {
				return err
			}
			node.Taints = next
			b.PutNode(node)
		}
		response.Node = r.Describe(node)
		return nil
	})
}

// checkMembersKnow refuses a record of which a member's curator would pass on only a part.
func checkMembersKnow(r *store.Records, what string) error {
	if member := operations.MemberFromBefore(r); member != nil {
		return status.Errorf(codes.FailedPrecondition, "the member %s runs a release from before %s: finish `metroctl cluster update` first", member.GetName(), what)
	}
	return nil
}
