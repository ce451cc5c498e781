package supervisor

import (
	"context"
	"os/exec"
	"testing"
	"testing/synctest"
	"time"

	"metropolis.local/pkg/logtree"
)

func TestOnlyAProcessThatHangsIsGivenUp(t *testing.T) {
	pass, fail := func(context.Context) error { return nil }, func(context.Context) error { return errBroken }
	silence := func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
	slow := func(context.Context) error { time.Sleep(probeTimeout - time.Second); return nil }
	const never = time.Hour
	for name, c := range map[string]struct {
		// first answers the first probe, and then all the others.
		first, then Service
		activity    activity
		state       State // after 40 s
		endsWithin  time.Duration
	}{
		"well":                         {pass, pass, resting, StateHealthy, never},
		"slow":                         {pass, slow, resting, StateHealthy, never},
		"says that it lacks a quorum":  {pass, fail, resting, StateUnready, never},
		"waits for a quorum, in start": {silence, silence, resting, StateStarting, never},
		"deadlocked":                   {pass, silence, resting, StateUnready, 85 * time.Second},
		"stopped":                      {pass, silence, stopped, StateUnready, 85 * time.Second},
		"stopped while it starts":      {silence, silence, stopped, StateStarting, 85 * time.Second},
		"spins":                        {pass, silence, working, StateUnready, 20 * time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			next := c.first
			p := &prober{activity: func() activity { return c.activity }, probe: func(ctx context.Context) error {
				probe := next
				next = c.then
				return probe(ctx)
			}}
			ctx, cancel := context.WithTimeout(t.Context(), never)
			defer cancel()
			tree, began := New(logtree.New()), time.Now()
			time.AfterFunc(40*time.Second, func() {
				if got := tree.Snapshot()[0]; got.State != c.state {
					t.Errorf("%s: it is %v (%s), want %v", name, got.State, got.Note, c.state)
				}
			})
			_ = tree.Run(ctx, func(ctx context.Context) error { return Fatal(p.run(ctx)) })
			if took := time.Since(began); took > c.endsWithin || took < c.endsWithin*2/3 {
				t.Errorf("%s: it was given up after %v, want about %v", name, took, c.endsWithin)
			}
		})
	}
}

func TestActivityOfRealProcesses(t *testing.T) {
	for script, want := range map[string]activity{"exec sleep 600": resting, "while :; do :; done": working, "kill -STOP $$": stopped} {
		cmd := exec.CommandContext(t.Context(), "/bin/sh", "-c", script)
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		// The kernel has no event for a change of state.
		for deadline := time.Now().Add(time.Minute); activityOf(cmd.Process.Pid) != want; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("%q never has the activity %d", script, want)
			}
		}
		_, _ = cmd.Process.Kill(), cmd.Wait()
	}
}
