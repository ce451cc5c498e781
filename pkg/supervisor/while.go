package supervisor

import (
	"cmp"
	"context"
	"errors"

	"metropolis.local/pkg/event"
)

// While returns the service "run this while that value holds". It calls run
// for as long as key, applied to v, gives true and the same K. When either
// changes, run is stopped with its children before the next run starts. Other
// changes to v disturb nothing.
//
// run takes While's own place in the tree: its health, children and errors are
// While's. If it returns nil, it is done until the key changes. While v is unset
// or key gives false, the state is [StateIdle], which counts as ready.
func While[T any, K comparable](v *event.Value[T], key func(T) (K, bool), run func(context.Context, K) error) Service {
	type desired struct {
		key K
		run bool
	}
	desiredFor := func(value T) desired {
		if k, ok := key(value); ok {
			return desired{key: k, run: true}
		}
		return desired{}
	}
	return func(ctx context.Context) error {
		self := scopeOf(ctx)
		if self == nil {
			return errors.New("supervisor: While called outside a tree")
		}
		for ctx.Err() == nil {
			var current desired
			if value, ok := v.Lookup(); ok {
				current = desiredFor(value)
			}
			changed := func(ctx context.Context) error {
				_, err := v.Await(ctx, func(value T) bool { return desiredFor(value) != current })
				return err
			}
			var err error
			if current.run {
				err = self.service.runUntil(ctx, changed, func(ctx context.Context) error { return run(ctx, current.key) })
			} else {
				self.service.enter(StateIdle)
				err = changed(ctx)
			}
			if err != nil {
				return err
			}
		}
		return ctx.Err()
	}
}

// runUntil runs s in c's place until changed returns. It ends early only if s fails.
func (c *Child) runUntil(ctx context.Context, changed, s Service) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watched := make(chan error, 1)
	go func() {
		defer cancel()
		call(ctx, changed, watched)
	}()

	err := c.runOnce(ctx, s)
	if err == nil {
		c.enter(StateDone)
	} else if !errors.Is(err, errInterrupted) {
		cancel()
		return cmp.Or(err, <-watched)
	}
	return <-watched
}
