// Package clock keeps a machine's time.
//
// Time starts no lower than the build or the last time that NTP confirmed, so a dead battery
// cannot take it far back. NTP then corrects it either way. Only the servers that the network's
// parameters or DHCP name are ever asked.
package clock

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/beevik/ntp"
	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

const (
	queryTimeout = 2 * time.Second
	pollInterval = 64 * time.Second
	// Until a server first answers, it is asked as often as servers commonly allow.
	eagerInterval = 8 * time.Second
	saveInterval  = time.Hour

	// A smaller error than maxSlew is worked off gradually, so that time never runs backward for it.
	maxSlew = 500 * time.Millisecond
	// minLeap is the least correction that can invalidate what was issued before it.
	minLeap = 5 * time.Minute
)

// Clock is the service.
type Clock struct {
	// Built is when this program was.
	Built time.Time
	// File keeps the last confirmed time over a reboot.
	File string
	// Servers are hosts, with optional ports. It is set once the network is up, even if there are none.
	Servers *event.Value[[]string]
	// Step moves the clock at once, and Slew gradually: see the functions of those names.
	Step, Slew func(time.Duration) error
	// Leaps counts large corrections. It is first set once NTP has had its first chance.
	Leaps *event.Value[int]

	saved time.Time
}

// Run keeps the time until ctx ends. It is healthy once the clock is past its floor.
func (c *Clock) Run(ctx context.Context) error {
	// Not even a clock that cannot be set may hold up those who wait for Leaps.
	release := func() { c.Leaps.Update(func(n int) int { return n }) }
	defer release()
	if err := c.raise(ctx); err != nil {
		return err
	}
	supervisor.Healthy(ctx)
	if _, err := c.Servers.Await(ctx, nil); err != nil {
		return err
	}
	for interval := eagerInterval; ; {
		changed := c.Servers.Changed()
		servers := c.Servers.Get()
		if len(servers) == 0 {
			supervisor.Note(ctx, "no time server is known")
		} else if offset, err := measure(ctx, servers); err != nil {
			supervisor.WaitingFor(ctx, "a time server: "+strings.Join(servers, ", "))
			supervisor.Log(ctx).Debug("no time server answered", zap.Error(err))
		} else if err := c.correct(ctx, offset); err != nil {
			return err
		} else {
			supervisor.Note(ctx, "set by "+strings.Join(servers, ", "))
			interval = pollInterval
		}
		release()
		select {
		case <-time.After(interval):
		case <-changed:
			interval = eagerInterval
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// raise steps a clock that is known to be behind.
func (c *Clock) raise(ctx context.Context) error {
	var saved storedv1.Clock
	if err := storage.LoadReplaceable(c.File, &saved, supervisor.Log(ctx)); err != nil {
		supervisor.Log(ctx).Warn("the last confirmed time is unknown", zap.Error(err))
	}
	behind := max(time.Until(c.Built), time.Until(saved.GetConfirmed().AsTime()))
	if behind <= 0 {
		return nil
	}
	supervisor.Log(ctx).Warn("the clock is behind a time that has passed, and is set to it", zap.Duration("by", behind))
	return c.Step(behind)
}

// correct applies an offset that NTP measured, and saves the result now and then.
func (c *Clock) correct(ctx context.Context, offset time.Duration) error {
	confirmed := time.Now().Add(offset)
	if offset.Abs() > maxSlew {
		if err := c.Step(offset); err != nil {
			return err
		}
		supervisor.Log(ctx).Warn("NTP stepped the clock", zap.Duration("by", offset))
	} else if err := c.Slew(offset); err != nil {
		return err
	}
	// This may lower the floor: one wrong answer must not outlast the next right one.
	if offset.Abs() > maxSlew || time.Since(c.saved) > saveInterval {
		if err := storage.Save(c.File, &storedv1.Clock{Confirmed: timestamppb.New(confirmed)}); err != nil {
			supervisor.Log(ctx).Error("the next boot may start from an older time", zap.Error(err))
		}
		c.saved = time.Now()
	}
	if offset.Abs() >= minLeap {
		c.Leaps.Update(func(n int) int { return n + 1 })
	}
	return nil
}

// measure returns the median of the servers' offsets, so that of three, one may be wrong. Of the
// middle two it takes the smaller correction.
func measure(ctx context.Context, servers []string) (time.Duration, error) {
	offsets, failures := make([]time.Duration, len(servers)), make([]error, len(servers))
	var queries sync.WaitGroup
	for i, server := range servers {
		queries.Go(func() { offsets[i], failures[i] = query(ctx, server) })
	}
	queries.Wait()
	var answers []time.Duration
	for i, offset := range offsets {
		if failures[i] == nil {
			answers = append(answers, offset)
		}
	}
	if answers == nil {
		return 0, errors.Join(failures...)
	}
	slices.Sort(answers)
	low, high := answers[(len(answers)-1)/2], answers[len(answers)/2]
	if high.Abs() < low.Abs() {
		return high, nil
	}
	return low, nil
}

func query(ctx context.Context, server string) (time.Duration, error) {
	response, err := ntp.QueryWithOptions(server, ntp.QueryOptions{
		Timeout: queryTimeout,
		// The library's own would wait on DNS with no limit.
		Dialer: func(_, address string) (net.Conn, error) {
			return (&net.Dialer{Timeout: queryTimeout}).DialContext(ctx, "udp", address)
		},
	})
	if err == nil {
		err = response.Validate()
	}
	if err != nil {
		return 0, fmt.Errorf("%s: %w", server, err)
	}
	return response.ClockOffset, nil
}
