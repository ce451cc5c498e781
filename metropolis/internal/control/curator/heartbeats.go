package curator

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

// Heartbeat answers only while the caller is a node of the cluster.
func (s *server) Heartbeat(stream grpc.BidiStreamingServer[pb.HeartbeatRequest, pb.HeartbeatResponse]) error {
	return s.asNode(stream.Context(), func(ctx context.Context, view *store.NodeView) error {
		for {
			if _, err := stream.Recv(); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			if err := view.Exists.Err(); err != nil {
				return err
			}
			s.liveness.Hear(rpc.CallerOf(ctx).ID)
			if err := stream.Send(&pb.HeartbeatResponse{}); err != nil {
				return err
			}
		}
	})
}

func (s *server) GetHeartbeats(context.Context, *pb.GetHeartbeatsRequest) (*pb.GetHeartbeatsResponse, error) {
	return &pb.GetHeartbeatsResponse{Ages: s.liveness.Share()}, nil
}
