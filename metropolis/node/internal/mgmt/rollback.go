package mgmt

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/trust/access"
	pb "metropolis.local/proto/metropolis/v1"
)

func (m *management) Rollback(ctx context.Context, req *pb.RollbackRequest) (*pb.RollbackResponse, error) {
	// The only curator may be this node's, so the event cannot wait for the answer.
	response, err := m.node.Rollback(req.GetDryRun(), func() { access.RecordNow(ctx) })
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return response, nil
}
