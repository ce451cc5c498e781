package tinylb

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// These tests hold the default timings to their promises, on a fake clock.

// script plays a backend's probes, given the time since the start.
type script func(ctx context.Context, now time.Duration) error

func ready(context.Context, time.Duration) error { return nil }

// hang answers after a delay.
func hang(ctx context.Context, delay time.Duration) error {
	select {
	case <-time.After(delay):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func refuse(context.Context, time.Duration) error { return errors.New("not ready") }

// during plays a fault for a period. The fault is given the time that is left.
func during(from, to time.Duration, fault func(context.Context, time.Duration) error) script {
	return func(ctx context.Context, now time.Duration) error {
		if now >= from && now < to {
			return fault(ctx, to-now)
		}
		return nil
	}
}

// simulate returns a pool with one member for each script.
func simulate(t *testing.T, scripts ...script) *pool {
	began := time.Now()
	var list []Backend
	for i := range scripts {
		list = append(list, Backend{Name: string(rune('a' + i)), Address: "simulated:1"})
	}
	b := Balancer{NewProbe: func(b Backend) Probe {
		return Probe{Check: func(ctx context.Context) error { return scripts[b.Name[0]-'a'](ctx, time.Since(began)) }}
	}}
	p := newPool(t.Context(), b.withDefaults())
	t.Cleanup(p.tasks.Wait)
	p.setBackends(t.Context(), list)
	synctest.Wait()
	return p
}

// carry gives member i a connection, and returns a test of whether it is open.
func carry(p *pool, i int) (open func() bool) {
	client, server := net.Pipe()
	must(0, p.attach(&link{member: p.members[i], client: client, server: server}))
	return func() bool {
		synctest.Wait()
		return client.SetDeadline(time.Time{}) == nil
	}
}

// choices names the members that the next two clients would dial first.
func choices(ctx context.Context, p *pool) (names string) {
	for range 2 {
		p.refresh(ctx)
		names += p.pick(nil, nil).Name
	}
	return names
}

// forSeeds runs test many times, with a source of random durations.
func forSeeds(t *testing.T, test func(t *testing.T, upTo func(time.Duration) time.Duration)) {
	for seed := range uint64(200) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			test(t, func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) })
			if t.Failed() {
				t.Logf("seed %d", seed)
			}
		})
	}
}

var faults = map[string]script{"hanging": hang, "refusing": refuse}

func TestLoneFailureIsLeftInThreeSeconds(t *testing.T) {
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			forSeeds(t, func(t *testing.T, upTo func(time.Duration) time.Duration) {
				onset := time.Second + upTo(20*time.Second)
				p := simulate(t, during(onset, time.Hour, fault), ready)
				open := carry(p, 0)
				time.Sleep(onset + 2*time.Second)
				if got := choices(t.Context(), p); got != "bb" || !open() {
					t.Errorf("after 2 s: new clients go to %q, open is %v; want bb, true", got, open())
				}
				time.Sleep(time.Second)
				if open() {
					t.Error("the connection is open after 3 s")
				}
			})
		})
	}
}

func TestSlowWitnessDelaysLeavingToFiveSecondsAtMost(t *testing.T) {
	forSeeds(t, func(t *testing.T, upTo func(time.Duration) time.Duration) {
		onset, latency := time.Second+upTo(20*time.Second), upTo(600*time.Millisecond)
		slow := func(ctx context.Context, _ time.Duration) error { return hang(ctx, latency) }
		open := carry(simulate(t, during(onset, time.Hour, hang), slow), 0)
		time.Sleep(onset + 5*time.Second)
		if open() {
			t.Error("the connection is open after 5 s")
		}
	})
}

func TestSharedFailureResetsNothing(t *testing.T) {
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			forSeeds(t, func(t *testing.T, upTo func(time.Duration) time.Duration) {
				// Each backend fails, and recovers, up to a second apart from the others.
				from := time.Second + upTo(10*time.Second)
				to := from + upTo(5*time.Second)
				outage := func() script { return during(from+upTo(time.Second), to+upTo(time.Second), fault) }
				p := simulate(t, outage(), outage(), outage())
				a, b := carry(p, 0), carry(p, 1)
				time.Sleep(30 * time.Second)
				if !a() || !b() {
					t.Error("a connection was reset")
				}
			})
		})
	}
}

func TestStallsResetNothing(t *testing.T) {
	forSeeds(t, func(t *testing.T, upTo func(time.Duration) time.Duration) {
		// A backend on a busy machine: it stops for up to 2.4 s in every five.
		stall := upTo(2400 * time.Millisecond)
		busy := func(ctx context.Context, now time.Duration) error {
			return hang(ctx, stall-now%(5*time.Second))
		}
		open := carry(simulate(t, busy, ready), 0)
		time.Sleep(time.Minute)
		if !open() {
			t.Errorf("stalls of %v reset the connection", stall)
		}
	})
}

func TestOneLongProbeResetsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// This is how it looks when the balancer's own process is paused.
		paused := func(ctx context.Context, _ time.Duration) error {
			time.Sleep(10 * time.Second)
			return ctx.Err()
		}
		open := carry(simulate(t, during(time.Second, 2*time.Second, paused), ready), 0)
		time.Sleep(time.Minute)
		if !open() {
			t.Error("the connection was reset")
		}
	})
}

func TestIdleBackendIsProbedRarelyButBeforeUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var probes atomic.Int32
		p := simulate(t, func(ctx context.Context, now time.Duration) error {
			probes.Add(1)
			return during(61*time.Second, time.Hour, hang)(ctx, now)
		}, ready)
		time.Sleep(62 * time.Second)
		if n := probes.Load(); n > 6 {
			t.Errorf("an idle backend was probed %d times in a minute", n)
		}
		if got := choices(t.Context(), p); got != "bb" {
			t.Errorf("new clients go to %q, and a has frozen since its last probe", got)
		}
	})
}

func TestOnlyBackendIsSpared(t *testing.T) {
	for name, state := range map[string]script{"healthy": ready, "overloaded": during(0, time.Hour, hang)} {
		synctest.Test(t, func(t *testing.T) {
			var probes atomic.Int32
			p := simulate(t, func(ctx context.Context, now time.Duration) error {
				probes.Add(1)
				return state(ctx, now)
			})
			carry(p, 0)
			for range 60 {
				time.Sleep(time.Second)
				choices(t.Context(), p)
			}
			if n := probes.Load(); n > 10 {
				t.Errorf("it was probed %d times in a minute while %s", n, name)
			}
		})
	}
}

func TestOnlyBackendIsLeftOnceAnotherComes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := simulate(t, during(time.Second, time.Hour, hang), ready)
		both := []Backend{p.members[0].Backend, p.members[1].Backend}
		p.setBackends(t.Context(), both[:1])
		open := carry(p, 0)
		time.Sleep(5 * time.Second)
		p.setBackends(t.Context(), both)
		time.Sleep(5 * time.Second)
		if open() {
			t.Error("its connection is still open")
		}
	})
}

func TestFirstBackendToStartIsNoticedQuickly(t *testing.T) {
	forSeeds(t, func(t *testing.T, upTo func(time.Duration) time.Duration) {
		boot := upTo(time.Minute)
		p := simulate(t, refuse, during(0, boot, refuse))
		time.Sleep(boot + 251*time.Millisecond)
		if got := choices(t.Context(), p); got != "bb" {
			t.Errorf("new clients go to %q", got)
		}
	})
}

func TestSlowDialIsNotRacedByAFailingBackend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := simulate(t, ready, refuse)
		first := p.members[:1]
		if m := p.pick(first, first); m != nil {
			t.Errorf("%s was picked while a healthy backend may yet answer", m.Name)
		}
		if m := p.pick(first, nil); m != p.members[1] {
			t.Error("the failing backend was not picked as a last resort")
		}
	})
}
