package health

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

func TestATrialPassesOnlyServicesThatStayUp(t *testing.T) {
	for want, mesh := range map[string]supervisor.Service{
		"<nil>": supervisor.Wait,
		"podnet.mesh keeps failing: it broke": func(ctx context.Context) error {
			supervisor.Healthy(ctx)
			time.Sleep(time.Second)
			return errors.New("it broke")
		},
		"podnet.mesh is not up after 3m0s: waiting for a link": func(ctx context.Context) error {
			supervisor.WaitingFor(ctx, "a link")
			<-ctx.Done()
			return ctx.Err()
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			_ = supervisor.New(logtree.New()).Run(t.Context(), func(ctx context.Context) error {
				mgmt := supervisor.Start(ctx, "mgmt", supervisor.Wait)
				podnet := supervisor.Start(ctx, "podnet", func(ctx context.Context) error {
					supervisor.Start(ctx, "mesh", mesh)
					return supervisor.Wait(ctx)
				})
				if got := fmt.Sprint(AwaitSteady(ctx, mgmt, podnet)); got != want {
					t.Errorf("got %q, want %q", got, want)
				}
				return nil
			})
		})
	}
}
