package supervisor

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"metropolis.local/pkg/event"
)

type config struct {
	on      bool
	address string
	other   int
}

func addressOf(c *config) (string, bool) { return c.address, c.on }

func TestWhileFollowsItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var v event.Value[*config]
		j := make(journal, 100)
		tree := run(t, While(&v, addressOf, func(ctx context.Context, address string) error {
			j <- address + " started"
			Start(ctx, "child", j.service(address))
			return Wait(ctx)
		}))
		tree.want(":idle")
		if err := tree.root.Ready(t.Context()); err != nil {
			t.Fatal(err)
		}

		v.Set(&config{on: true, address: "a"})
		j.want(t, "a started")
		tree.want(":healthy child:healthy")

		v.Set(&config{on: true, address: "a", other: 1})
		j.want(t)

		v.Set(&config{on: true, address: "b"})
		j.want(t, "a stopping")
		v.Set(&config{on: true, address: "c"})
		time.Sleep(time.Second)
		j.want(t, "a stopped", "c started")

		v.Set(&config{address: "c"})
		time.Sleep(time.Second)
		j.want(t, "c stopping", "c stopped")
		tree.want(":idle")
		if s := tree.Snapshot()[0]; s.Restarts != 0 || s.LastError != "" {
			t.Errorf("a change of key counted as a failure: %+v", s)
		}
	})
}

func TestWhileRetriesFailureButNotSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var v event.Value[*config]
		v.Set(&config{on: true, address: "a"})
		j := make(journal, 100)
		runs := 0
		tree := run(t, While(&v, addressOf, func(_ context.Context, address string) error {
			j <- address
			if runs++; runs == 1 {
				return errBroken
			}
			return nil
		}))
		tree.want(":backoff")
		time.Sleep(time.Hour)
		tree.want(":done")
		j.want(t, "a", "a")
		v.Set(&config{on: true, address: "b"})
		j.want(t, "b")
	})
}

func TestWhileSparesItsCallersChildren(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var v event.Value[*config]
		v.Set(&config{on: true})
		tree := run(t, func(ctx context.Context) error {
			Start(ctx, "outer", Wait)
			return While(&v, addressOf, func(ctx context.Context, _ string) error {
				Start(ctx, "inner", Wait)
				return Wait(ctx)
			})(ctx)
		})
		tree.want(":healthy outer:healthy inner:healthy")
		v.Set(&config{})
		tree.want(":idle outer:healthy")
		v.Set(&config{on: true})
		tree.want(":healthy outer:healthy inner:healthy")

		v.Set(nil) // the key panics
		tree.want(":backoff")
	})
}
