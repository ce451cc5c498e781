package mgmt

import (
	"context"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/pkg/supervisor"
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

// APIServer is the node's own, as far as revoking needs it.
type APIServer interface {
	// Admits reports whether it would let a node act.
	Admits(nodeID string) bool
	// CloseRefused returns once nobody whom it now refuses has a connection from before.
	CloseRefused(context.Context) error
}

func (m *management) FindUser(ctx context.Context, req *pb.FindUserRequest) (*pb.FindUserResponse, error) {
	if m.node.Users.Get().Has(req.GetName()) {
		return &pb.FindUserResponse{Found: true}, nil
	}
	for _, apiserver := range supervisor.Offers[APIServer](m.node.Tree) {
		return &pb.FindUserResponse{}, apiserver.CloseRefused(ctx)
	}
	return &pb.FindUserResponse{}, nil
}

func (m *management) FindNode(ctx context.Context, req *pb.FindNodeRequest) (*pb.FindNodeResponse, error) {
	for _, apiserver := range supervisor.Offers[APIServer](m.node.Tree) {
		if apiserver.Admits(req.GetNodeId()) {
			return &pb.FindNodeResponse{Found: true}, nil
		}
		return &pb.FindNodeResponse{}, apiserver.CloseRefused(ctx)
	}
	return &pb.FindNodeResponse{}, nil
}
