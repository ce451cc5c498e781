package client

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// pollInterval paces the waits for what has no watch.
	pollInterval = 100 * time.Millisecond
	// attemptTimeout frees a wait from a peer that freezes in the middle of a call.
	attemptTimeout = 10 * time.Second
)

// NotYet is an error that time may mend. It says what is still missing.
type NotYet string

func (n NotYet) Error() string { return string(n) }

// Transient reports whether trying again may succeed: after a NotYet, an election or a timeout.
func Transient(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Aborted:
		return true
	}
	_, notYet := errors.AsType[NotYet](err)
	return notYet || errors.Is(err, context.DeadlineExceeded)
}

var grpcWrapping = regexp.MustCompile(`rpc error: code = \w+ desc = |connection error: desc = |transport: (Error while dialing: )?`)

// Explain returns an error's text without what gRPC wraps around it.
func Explain(err error) string {
	if s, ok := err.(interface{ GRPCStatus() *status.Status }); ok && s.GRPCStatus().Code() == codes.DeadlineExceeded {
		return "timed out"
	}
	return grpcWrapping.ReplaceAllString(err.Error(), "")
}

type progressKey struct{}

// WithProgress returns a context whose waits say what they are waiting for, in a line that replaces
// the last. An empty line ends a wait. show may be called from several goroutines.
func WithProgress(ctx context.Context, show func(line string)) context.Context {
	return context.WithValue(ctx, progressKey{}, show)
}

// Progress shows a line to whoever called WithProgress.
func Progress(ctx context.Context, line string) {
	if show, ok := ctx.Value(progressKey{}).(func(string)); ok {
		show(line)
	}
}

// Await calls try until it returns nil or an error that is not Transient, and gives each attempt 10 s.
// If ctx ends first, the error reads "timed out waiting for", what, and the last reason that try gave.
func Await(ctx context.Context, what string, try func(context.Context) error) error {
	defer Progress(ctx, "")
	var reason error
	for round := 1; ; round++ {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		err := try(attempt)
		cancel()
		if err == nil {
			return nil
		}
		// An attempt that was cut short knows less than the one before it.
		if over := Expired(ctx); !over && !Transient(err) {
			return err
		} else if !over || reason == nil {
			reason = err
		}
		showWaiting(ctx, what, reason)
		select {
		case <-time.After(pollInterval * time.Duration(min(1+round/100, 5))):
		case <-ctx.Done():
			return gaveUp(ctx, what, reason)
		}
	}
}

// Await is the function of that name for a try that calls this client, which looks for the curators
// elsewhere whenever none is available.
func (c *Client) Await(ctx context.Context, what string, try func(context.Context) error) error {
	return Await(ctx, what, func(attempt context.Context) error {
		err := try(attempt)
		c.afterCall(attempt, err)
		return err
	})
}

// Call makes a call to a curator, and repeats it through elections and failures until ctx ends:
//
//	cluster, err := client.Call(ctx, c, c.GetCluster, &pb.GetClusterRequest{})
//
// A call whose reply was lost is made twice, so CreateTicket can leave a ticket that nobody has seen.
func Call[Request, Reply any](ctx context.Context, c *Client, method func(context.Context, Request, ...grpc.CallOption) (Reply, error), request Request) (reply Reply, err error) {
	err = c.Await(ctx, "the cluster to answer", func(ctx context.Context) (err error) {
		reply, err = method(ctx, request)
		return err
	})
	return reply, err
}

// Expired reports whether ctx has ended. It also consults the clock, since a peer can act on a
// deadline before its timer fires here.
func Expired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || (ok && !time.Now().Before(deadline))
}

func showWaiting(ctx context.Context, what string, reason error) {
	Progress(ctx, "Waiting for "+what+": "+Explain(reason))
}

// gaveUp is the error of a wait whose context has ended.
func gaveUp(ctx context.Context, what string, reason error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return fmt.Errorf("interrupted while waiting for %s: %w", what, reason)
	}
	return fmt.Errorf("timed out waiting for %s: %w", what, reason)
}
