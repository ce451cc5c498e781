package curator

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) WatchNode(_ *pb.WatchNodeRequest, stream grpc.ServerStreamingServer[pb.WatchNodeResponse]) error {
	return s.asNode(stream.Context(), func(ctx context.Context, view *nodeView) error {
		for response := range view.Watch(ctx) {
			if err := stream.Send(response); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

func (s *server) WatchBackends(_ *pb.WatchBackendsRequest, stream grpc.ServerStreamingServer[pb.WatchBackendsResponse]) error {
	return s.asNode(stream.Context(), func(ctx context.Context, _ *nodeView) error {
		for range s.store.backends.Watch(ctx) {
			if err := stream.Send(&pb.WatchBackendsResponse{Backends: s.currentBackends()}); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

// currentBackends has the position of the records as a whole. That of the list's last change would
// differ between curators that loaded at different times, and nodes compare lists from several.
func (s *server) currentBackends() *pb.Backends {
	return read(s.store, func(r *records) *pb.Backends {
		return &pb.Backends{Position: r.position(), Members: s.store.backends.Get().GetMembers()}
	})
}

func (s *server) WatchPeers(_ *pb.WatchPeersRequest, stream grpc.ServerStreamingServer[pb.WatchPeersResponse]) error {
	return s.asNode(stream.Context(), func(ctx context.Context, _ *nodeView) error {
		for c := range s.store.peers.watch(ctx) {
			if err := c.send(stream, &pb.WatchPeersResponse{Position: c.position, Changed: c.changed, Removed: c.removed}); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

func (s *server) WatchRoster(_ *pb.WatchRosterRequest, stream grpc.ServerStreamingServer[pb.WatchRosterResponse]) error {
	return s.asNode(stream.Context(), func(ctx context.Context, _ *nodeView) error {
		for c := range s.store.roster.watch(ctx) {
			// A seat is enough: its holder has these records on disk, and may still be stopping its controller.
			if s.callingNode(ctx).GetSeat() == nil {
				return status.Error(codes.PermissionDenied, "only a ConsensusMember may watch the roster")
			}
			if err := c.send(stream, &pb.WatchRosterResponse{Position: c.position, Changed: c.changed, Removed: c.removed}); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

func (s *server) WatchUsers(_ *pb.WatchUsersRequest, stream grpc.ServerStreamingServer[pb.WatchUsersResponse]) error {
	return s.asNode(stream.Context(), func(ctx context.Context, _ *nodeView) error {
		for c := range s.store.users.watch(ctx) {
			if err := c.send(stream, &pb.WatchUsersResponse{Position: c.position, Changed: c.changed, Removed: c.removed}); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}
