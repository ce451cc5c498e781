package tinylb

import (
	"io"
	"testing"
	"testing/synctest"
	"time"

	"metropolis.local/pkg/supervisor"
)

func TestStatsCountClients(t *testing.T) {
	a := newServer(t, "a")
	r := start(t, Balancer{}, a)
	var meter Meter
	for _, meter = range supervisor.Offers[Meter](r.tree) {
	}
	r.who(r.dial())
	r.who(r.dial())
	if s := meter(); s.Refused != 0 || len(s.Backends) != 1 || s.Backends[0] != (BackendStats{Backend: a.Backend, Open: 2, Connections: 2}) {
		t.Errorf("with two clients, got %+v", s)
	}
	r.set()
	r.awaitNote("no backends")
	wantEnd(t, r.dial(), io.EOF)
	if s := meter(); s.Refused != 1 || len(s.Backends) != 0 {
		t.Errorf("with no backend, got %+v", s)
	}
}

func TestStatsCountResets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := simulate(t, during(time.Second, time.Hour, refuse), ready)
		carry(p, 0)
		time.Sleep(time.Minute)
		if got := p.stats().Backends; got[0] != (BackendStats{Backend: got[0].Backend, Failing: true, Connections: 1, Resets: 1}) || got[1].Failing {
			t.Errorf("got %+v", got)
		}
	})
}
