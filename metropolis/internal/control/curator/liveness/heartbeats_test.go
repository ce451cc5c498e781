package liveness

import (
	"testing"
	"testing/synctest"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

func wantHealth(t *testing.T, h *heartbeats, want pb.Health, wantAge time.Duration) {
	t.Helper()
	if got, age := h.HealthAndAge("node"); got != want || age.AsDuration() != wantAge {
		t.Fatalf("got %v at the age of %v, want %v at %v", got, age.AsDuration(), want, wantAge)
	}
}

func TestHealthOverTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHeartbeats()
		time.Sleep(heartbeatTimeout - 1)
		wantHealth(t, h, pb.Health_HEALTH_UNKNOWN, 0)
		time.Sleep(time.Nanosecond)
		wantHealth(t, h, pb.Health_HEALTH_HEARTBEAT_TIMEOUT, 0)

		h.Hear("node")
		time.Sleep(heartbeatTimeout - 1)
		wantHealth(t, h, pb.Health_HEALTH_HEALTHY, heartbeatTimeout-1)
		time.Sleep(time.Nanosecond)
		wantHealth(t, h, pb.Health_HEALTH_HEARTBEAT_TIMEOUT, heartbeatTimeout)

		h.doubt()
		wantHealth(t, h, pb.Health_HEALTH_UNKNOWN, heartbeatTimeout)
		time.Sleep(heartbeatTimeout)
		wantHealth(t, h, pb.Health_HEALTH_HEARTBEAT_TIMEOUT, 2*heartbeatTimeout)
	})
}

func TestSharedHeartbeatsKeepTheirAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newHeartbeats(), newHeartbeats()
		a.Hear("node")
		time.Sleep(3 * time.Second)
		b.merge(a.Share())
		wantHealth(t, b, pb.Health_HEALTH_HEALTHY, 3*time.Second)
		if echo := b.Share(); len(echo) != 0 {
			t.Errorf("hearsay is passed on, and could keep a dead node alive: %v", echo)
		}

		b.Hear("node")
		b.merge(a.Share())
		wantHealth(t, b, pb.Health_HEALTH_HEALTHY, 0)
		time.Sleep(heartbeatTimeout)
		if stale := a.Share(); len(stale) != 0 {
			t.Errorf("heartbeats past the timeout are shared: %v", stale)
		}
	})
}
