package liveness

import (
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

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

// Hear takes in a heartbeat that came to this curator.
func (h *heartbeats) Hear(id string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	h.own[id], h.latest[id] = now, now
}

// Share returns the recent heartbeats that this curator heard itself.
func (h *heartbeats) Share() map[string]*durationpb.Duration {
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

// LastHeard is zero for a node that never was.
func (h *heartbeats) LastHeard(id string) time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.latest[id]
}

// HealthAndAge returns a node's health, and the age of its last heartbeat if one was heard.
func (h *heartbeats) HealthAndAge(id string) (pb.Health, *durationpb.Duration) {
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

// Health is HealthAndAge without the age.
func (h *heartbeats) Health(id string) pb.Health {
	health, _ := h.HealthAndAge(id)
	return health
}
