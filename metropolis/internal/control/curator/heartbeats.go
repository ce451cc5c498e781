package curator

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const heartbeatTimeout = 10 * time.Second

// heartbeats knows when each node was last heard by any curator. It is never stored: curators pass
// each other ages, which need no common clock.
type heartbeats struct {
	mu sync.Mutex // guards the rest
	// own holds what this curator heard itself, and latest what any did.
	own, latest map[string]time.Time
	// blindSince is when heartbeats may last have been missed for a fault that was not their sender's.
	blindSince time.Time
}

func newHeartbeats() *heartbeats {
	return &heartbeats{own: map[string]time.Time{}, latest: map[string]time.Time{}, blindSince: time.Now()}
}

func (h *heartbeats) hear(id string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	h.own[id], h.latest[id] = now, now
}

// share returns the recent heartbeats that this curator heard itself.
func (h *heartbeats) share() map[string]*durationpb.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	ages := make(map[string]*durationpb.Duration, len(h.own))
	for id, heard := range h.own {
		if age := time.Since(heard); age < heartbeatTimeout {
			ages[id] = durationpb.New(age)
		} else {
			delete(h.own, id)
		}
	}
	return ages
}

func (h *heartbeats) merge(ages map[string]*durationpb.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, age := range ages {
		if heard := time.Now().Add(-age.AsDuration()); heard.After(h.latest[id]) {
			h.latest[id] = heard
		}
	}
}

// doubt gives silent nodes one more timeout in which to find a working curator.
func (h *heartbeats) doubt() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.blindSince = time.Now()
}

// lastHeard is zero for a node that never was.
func (h *heartbeats) lastHeard(id string) time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.latest[id]
}

// health returns a node's health, and the age of its last heartbeat if one was heard.
func (h *heartbeats) health(id string) (pb.Health, *durationpb.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var age *durationpb.Duration
	if heard, ok := h.latest[id]; ok {
		age = durationpb.New(time.Since(heard))
	}
	switch {
	case age != nil && age.AsDuration() < heartbeatTimeout:
		return pb.Health_HEALTH_HEALTHY, age
	case time.Since(h.blindSince) < heartbeatTimeout:
		return pb.Health_HEALTH_UNKNOWN, age
	default:
		return pb.Health_HEALTH_HEARTBEAT_TIMEOUT, age
	}
}

func (s *server) health(id string) pb.Health {
	health, _ := s.heartbeats.health(id)
	return health
}

// Heartbeat answers only while the caller is a node of the cluster.
func (s *server) Heartbeat(stream grpc.BidiStreamingServer[pb.HeartbeatRequest, pb.HeartbeatResponse]) error {
	return s.asNode(stream.Context(), func(ctx context.Context, view *nodeView) error {
		for {
			if _, err := stream.Recv(); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			if err := view.exists.Err(); err != nil {
				return err
			}
			s.heartbeats.hear(rpc.CallerOf(ctx).ID)
			if err := stream.Send(&pb.HeartbeatResponse{}); err != nil {
				return err
			}
		}
	})
}

func (s *server) GetHeartbeats(context.Context, *pb.GetHeartbeatsRequest) (*pb.GetHeartbeatsResponse, error) {
	return &pb.GetHeartbeatsResponse{Ages: s.heartbeats.share()}, nil
}

// gatherHeartbeats is the service that asks the other curators what they have heard.
func (s *server) gatherHeartbeats(ctx context.Context) error {
	supervisor.Healthy(ctx)
	var before map[string]bool
	for tick := time.Tick(rpc.HeartbeatInterval); ; {
		alive := s.callRoll(ctx)
		for id := range before {
			if !alive[id] {
				s.heartbeats.doubt()
			}
		}
		before = alive
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
