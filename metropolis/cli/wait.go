package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// pollInterval paces the waits for what has no watch.
	pollInterval = 100 * time.Millisecond
	// attemptTimeout frees a command from a peer that freezes in the middle of a call.
	attemptTimeout = 10 * time.Second
	// glanceTimeout bounds a question whose answer a command can do without.
	glanceTimeout = 2 * time.Second
)

// notYet is an error that time may mend. It says what is still missing.
type notYet string

func (n notYet) Error() string { return string(n) }

func notYetf(format string, args ...any) error {
	return notYet(fmt.Sprintf(format, args...))
}

func isNotYet(err error) bool {
	_, ok := errors.AsType[notYet](err)
	return ok
}

// transient reports whether trying again may succeed.
func transient(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Aborted:
		return true
	}
	return isNotYet(err) || errors.Is(err, context.DeadlineExceeded)
}

// await calls try until it returns nil or an error that is not transient, such as notYet is.
// It shows progress meanwhile. If ctx ends first, the error reads "timed out waiting for", what,
// and the last reason that try gave.
func (e *environment) await(ctx context.Context, what string, try func(context.Context) error) error {
	defer e.clearProgress()
	var reason error
	for round := 1; ; round++ {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		err := try(attempt)
		cancel()
		if err == nil {
			return nil
		}
		// An attempt that was cut short knows less than the one before it.
		if over := expired(ctx); !over && !transient(err) {
			return err
		} else if !over || reason == nil {
			reason = err
		}
		e.progressf("Waiting for %s: %s", what, explain(reason))
		select {
		case <-time.After(pollInterval * time.Duration(min(1+round/100, 5))):
		case <-ctx.Done():
			return gaveUp(ctx, what, reason)
		}
	}
}

// gaveUp is the error of a wait whose context has ended.
func gaveUp(ctx context.Context, what string, reason error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return fmt.Errorf("interrupted while waiting for %s: %w", what, reason)
	}
	return fmt.Errorf("timed out waiting for %s: %w", what, reason)
}

// expired also consults the clock, since a peer can act on a deadline before its timer fires here.
func expired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || (ok && !time.Now().Before(deadline))
}

func refused(err error) bool { return status.Code(err) == codes.PermissionDenied }
