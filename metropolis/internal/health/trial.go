package health

import (
	"context"
	"errors"
	"time"

	"metropolis.local/metropolis/client/verdict"
	"metropolis.local/pkg/supervisor"
)

// PollInterval paces whoever waits for a verdict, which changes with time alone.
const PollInterval = 250 * time.Millisecond

// AwaitSteady returns nil once the services and all beneath them are steady, or why they will not be.
func AwaitSteady(ctx context.Context, services ...*supervisor.Child) error {
	for began, tick := time.Now(), time.Tick(PollInterval); ; {
		var unsteady verdict.Verdict
		for _, service := range services {
			unsteady = append(unsteady, Judge(service.Snapshot(), time.Now()).Unsteady(time.Now())...)
		}
		if len(unsteady) == 0 {
			return nil
		}
		if why := unsteady.Failure(time.Since(began)); why != "" {
			return errors.New(why)
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
