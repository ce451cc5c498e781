package curator

import (
	"context"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/trust/access"
	pb "metropolis.local/proto/metropolis/v1"
)

// holdChanges acknowledges no change that a fallback could undo. Nodes still report, since the trial
// needs that, and they would report the same again.
func holdChanges(mayRevert func() bool) grpc.ServerOption {
	return grpc.ChainUnaryInterceptor(func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		enrols := strings.HasPrefix(info.FullMethod, "/"+pb.Enrolment_ServiceDesc.ServiceName+"/")
		if (enrols || access.IsChange(ctx, info.FullMethod)) && mayRevert() {
			return nil, status.Error(codes.Unavailable, storage.WhyWritesWait)
		}
		return handle(ctx, request)
	})
}
