package mgmt

import (
	"context"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	"metropolis.local/metropolis/internal/access"
	pb "metropolis.local/proto/metropolis/v1"
)

// userOptions has a server record what users change, and end the streams of those who are revoked.
func (s *Server) userOptions(log *zap.Logger) []grpc.ServerOption {
	if s.Users == nil {
		return nil
	}
	recorder := access.Recorder{Log: log, Store: func(ctx context.Context, event *pb.Event) error {
		_, err := s.Curator.RecordEvent(ctx, &pb.RecordEventRequest{User: event.GetUser(), Message: event.GetMessage()})
		return err
	}}
	return append(recorder.Options(), access.EndRevoked(s.Users))
}

func (m *management) FindUser(_ context.Context, req *pb.FindUserRequest) (*pb.FindUserResponse, error) {
	return &pb.FindUserResponse{Found: m.node.Users.Get().Has(req.GetName())}, nil
}
