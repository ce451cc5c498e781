package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"metropolis.local/pkg/supervisor"
)

const (
	// SteadyTime is how long services must have been up to count as started.
	SteadyTime = 3 * time.Second
	// maxRestarts is more than a crash loop takes, since a trial that fails cannot be taken back.
	maxRestarts = 6
	// PollInterval paces whoever waits for a verdict, which changes with time alone.
	PollInterval = 250 * time.Millisecond
)

// Unsteady returns the services that have yet to be up for SteadyTime.
func (v Verdict) Unsteady(now time.Time) Verdict {
	return v.Where(func(s Service) bool {
		return !s.Up() || s.State == supervisor.StateHealthy && now.Sub(s.Since) < SteadyTime
	})
}

// Failure says why these services, unsteady after a wait, are not expected to come up. It is empty while they may.
func (v Verdict) Failure(waited time.Duration) string {
	for _, s := range v {
		if s.State == supervisor.StateBackoff && s.Restarts >= maxRestarts {
			return fmt.Sprintf("%s keeps failing: %s", s.Path, s.LastError)
		}
	}
	if len(v) == 0 || waited < StartTimeout {
		return ""
	}
	s := v.Culprit()
	return fmt.Sprintf("%s is not up after %s: %s", s.Path, StartTimeout, cmp.Or(s.Note, s.LastError, s.State.String()))
}

// AwaitSteady returns nil once the services and all beneath them are steady, or why they will not be.
func AwaitSteady(ctx context.Context, services ...*supervisor.Child) error {
	for began, tick := time.Now(), time.Tick(PollInterval); ; {
		var unsteady Verdict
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
