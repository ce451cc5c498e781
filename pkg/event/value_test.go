package event_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"metropolis.local/pkg/event"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestUnsetDiffersFromZero(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var v event.Value[int]
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if _, err := v.Await(ctx, nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Await on an unset value: %v", err)
		}
		if _, set := v.Lookup(); set {
			t.Error("a new value is set")
		}
		v.Set(0)
		if _, err := v.Await(t.Context(), nil); err != nil {
			t.Errorf("Await on zero: %v", err)
		}
	})
}

func TestChangedIsClosedByTheNextSet(t *testing.T) {
	var v event.Value[string]
	v.Set("a")
	changed := v.Changed()
	select {
	case <-changed:
		t.Fatal("closed by an earlier Set")
	default:
	}
	v.Set("b")
	<-changed
	if got := v.Get(); got != "b" {
		t.Errorf("got %q", got)
	}
}

func TestSlowWatcherSkipsToTheLatest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var v event.Value[int]
		v.Set(1)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		var seen []int
		for n := range v.Watch(ctx) {
			seen = append(seen, n)
			if n == 1 {
				v.Set(2)
				v.Set(3)
			}
		}
		if !slices.Equal(seen, []int{1, 3}) {
			t.Errorf("saw %v", seen)
		}
	})
}

func TestWatchersSeeUpdatesInOrderAndReachTheLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const writers, each = 8, 500
		var v event.Value[int]
		var wg sync.WaitGroup
		for range writers {
			wg.Go(func() {
				last := 0
				_, err := v.Await(t.Context(), func(n int) bool {
					if n <= last {
						t.Errorf("saw %d after %d", n, last)
					}
					last = n
					return n == writers*each
				})
				if err != nil {
					t.Error(err)
				}
			})
			wg.Go(func() {
				for range each {
					v.Update(func(n int) int { return n + 1 })
				}
			})
		}
		wg.Wait()
	})
}
