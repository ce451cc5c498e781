package tinylb

import (
	"context"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"metropolis.local/pkg/event"
)

func TestKilledBackendFailsNoClient(t *testing.T) {
	for name, b := range map[string]Balancer{"with probes": probed(), "without": {ConnectTimeout: hung}} {
		t.Run(name, func(t *testing.T) {
			victim := newServer(t, "victim")
			r := start(t, b, victim, newServer(t, "other"))
			victim.kill()
			r.wantOnly("other")
		})
	}
}

func TestBlackHoleStallsNoClient(t *testing.T) {
	hole := newServer(t, "hole")
	hole.dropPackets()
	// With no probes, only the race can save a client whose turn falls on the hole.
	r := start(t, Balancer{RaceDelay: 10 * time.Millisecond, ConnectTimeout: 2 * hung}, hole, newServer(t, "other"))
	r.wantOnly("other")
}

func TestBackendThatFailsAloneIsLeft(t *testing.T) {
	for name, fault := range map[string]func(*server){
		"frozen":          func(s *server) { s.frozen.Store(true) },
		"packets dropped": (*server).dropPackets,
		"not ready":       func(s *server) { s.unready.Store(true) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			victim := newServer(t, "victim")
			r := start(t, probed(), victim, newServer(t, "other"))
			doomed, spared := r.openTo("victim"), r.openTo("other")

			fault(victim)
			wantEnd(t, doomed, syscall.ECONNRESET)
			r.awaitNote("victim failing (")
			r.wantOnly("other")
			r.who(spared)
		})
	}
}

func TestRecoveredBackendIsUsedAgain(t *testing.T) {
	a := newServer(t, "a")
	b := probed()
	b.Patience = hung
	r := start(t, b, a, newServer(t, "b"))
	kept := r.openTo("a")

	a.unready.Store(true)
	r.awaitNote("a failing (not ready), b healthy")
	r.wantOnly("b")

	a.unready.Store(false)
	r.awaitNote("a healthy")
	r.openTo("a")
	r.who(kept)
}

func TestRemovedBackendLosesItsConnections(t *testing.T) {
	for name, replacement := range map[string][]*server{"removed": nil, "moved": {newServer(t, "a")}} {
		t.Run(name, func(t *testing.T) {
			b := newServer(t, "b")
			r := start(t, probed(), newServer(t, "a"), b)
			doomed, spared := r.openTo("a"), r.openTo("b")
			r.set(append(replacement, b)...)
			wantEnd(t, doomed, syscall.ECONNRESET)
			r.who(spared)
		})
	}
}

func TestAllFailingKeepsServing(t *testing.T) {
	a, b := newServer(t, "a"), newServer(t, "b")
	var rounds event.Value[int]
	config := probed()
	config.NewProbe = countFailures(config.NewProbe, &rounds)
	r := start(t, config, a, b)
	conns := []net.Conn{r.openTo("a"), r.openTo("b")}

	a.unready.Store(true)
	b.unready.Store(true)
	// Two backends are probed every 10 ms, so this outlasts the default patience.
	must(rounds.Await(t.Context(), func(n int) bool { return n > 600 }))
	for _, conn := range conns {
		r.who(conn)
	}
	r.openTo("a")
	r.openTo("b")
}

func countFailures(newProbe func(Backend) Probe, count *event.Value[int]) func(Backend) Probe {
	return func(b Backend) Probe {
		probe := newProbe(b)
		return Probe{Check: func(ctx context.Context) error {
			err := probe.Check(ctx)
			if err != nil {
				count.Update(func(n int) int { return n + 1 })
			}
			return err
		}}
	}
}

func TestClientIsClosedWhenNothingServes(t *testing.T) {
	// Where the balancer can know at once, it must not wait for ConnectTimeout.
	for name, test := range map[string]struct {
		timeout time.Duration
		prepare func(*rig, *server)
	}{
		"no list":    {50 * time.Millisecond, func(*rig, *server) {}},
		"empty list": {2 * hung, func(r *rig, _ *server) { r.set() }},
		"refused":    {2 * hung, func(r *rig, s *server) { s.kill(); r.set(s) }},
		"black hole": {50 * time.Millisecond, func(r *rig, s *server) { s.dropPackets(); r.set(s) }},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, Balancer{ConnectTimeout: test.timeout})
			test.prepare(r, newServer(t, "a"))
			wantEnd(t, r.dial(), io.EOF)
			if r.countLogs("no backend for a client") != 1 {
				t.Error("the refusal was not logged")
			}
		})
	}
}
