package supervisor

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"metropolis.local/pkg/event"
)

func TestAnOfferLastsAsLongAsItsRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var key event.Value[int]
		runs := make(chan context.Context, 2)
		r := run(t, func(ctx context.Context) error {
			Offer(ctx, 7)
			Offer(ctx, "of another type")
			Start(ctx, "a", While(&key, func(n int) (int, bool) { return n, n > 0 }, func(ctx context.Context, n int) error {
				Offer(ctx, n)
				runs <- ctx
				return Wait(ctx)
			}))
			return Wait(ctx)
		})
		want := func(want string) {
			t.Helper()
			synctest.Wait()
			var got []string
			for path, n := range Offers[int](r.Tree) {
				got = append(got, fmt.Sprint(path, ":", n))
			}
			if strings.Join(got, " ") != want {
				t.Fatalf("the offers are %q, want %q", got, want)
			}
		}
		key.Set(1)
		want(":7 a:1")
		key.Set(2)
		want(":7 a:2")
		Offer(<-runs, 3)
		Offer(t.Context(), 4)
		want(":7 a:2")
		key.Set(0)
		want(":7")
		r.stop()
		want("")
	})
}
