package supervisor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"
)

const (
	// Probes are frequent at first, for a quick boot, then slow down so as not
	// to burden a machine that is slow already.
	minStartInterval = 25 * time.Millisecond
	maxStartInterval = time.Second
	probeInterval    = 5 * time.Second
	probeTimeout     = 10 * time.Second
	// unreadyAfter is how long probes must have failed for a healthy process to be unready.
	unreadyAfter = 15 * time.Second

	// A process that answers no probe is sampled each second. It hangs once
	// hangSamples have found it at rest, unless more than a quarter of all found
	// it at work. After maxSamples, work is no excuse.
	hangSamples = 60
	maxSamples  = 15 * 60
)

var errHung = errors.New("it had stopped answering probes")

// activity is what the kernel shows a process doing.
type activity int

const (
	resting activity = iota
	working          // running, or waiting for a processor or a disk
	stopped          // by a signal
)

// activityOf looks at every thread of a process.
func activityOf(pid int) activity {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", pid)) // The pattern is well-formed.
	for _, thread := range threads {
		stat, _ := os.ReadFile(thread) // empty if the thread has ended
		// The state follows the program's name, which may hold anything.
		switch rest := stat[bytes.LastIndexByte(stat, ')')+1:]; {
		case bytes.HasPrefix(rest, []byte(" T")):
			return stopped
		case bytes.HasPrefix(rest, []byte(" R")), bytes.HasPrefix(rest, []byte(" D")):
			return working
		}
	}
	return resting
}

// A prober keeps a process's state in the tree current.
type prober struct {
	probe    Service
	activity func() activity

	// started is set once a probe has passed. Until then a process may rest
	// without answering, as etcd does for want of a quorum.
	started bool
	// Samples since the last answer. They are counted and not timed, so that a
	// machine that was paused finds no hang.
	atRest, atWork int
}

// run returns nil when ctx ends, or else errHung.
func (p *prober) run(ctx context.Context) error {
	began := time.Now()
	for passed := began; ; {
		err := p.probeOnce(ctx)
		pause := maxStartInterval
		switch {
		case ctx.Err() != nil:
			return nil
		case p.hangs():
			return errHung
		case err == nil:
			if !p.started {
				Log(ctx).Info("ready", zap.Duration("after", time.Since(began).Round(time.Millisecond)))
			}
			p.started, passed, pause = true, time.Now(), probeInterval
			Note(ctx, "")
			Healthy(ctx)
		case !p.started:
			Note(ctx, "not ready: "+err.Error())
			pause = min(minStartInterval+time.Since(began)/50, maxStartInterval)
		case time.Since(passed) >= unreadyAfter:
			Unready(ctx, err.Error())
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil
		}
	}
}

// probeOnce samples the process while it waits for the answer. A panic in the probe is one more failure.
func (p *prober) probeOnce(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	result := make(chan error, 1)
	go call(ctx, p.probe, result)
	for tick := time.Tick(time.Second); ; {
		select {
		case <-tick:
			p.sample()
		case err := <-result:
			switch {
			case err != nil && ctx.Err() != nil:
				return fmt.Errorf("no answer within %s", probeTimeout)
			case err != nil && p.activity() == stopped: // The kernel has refused in its place.
				p.atRest++
			default:
				p.atRest, p.atWork = 0, 0
			}
			return err
		}
	}
}

func (p *prober) sample() {
	switch activity := p.activity(); {
	case activity == stopped, p.started && activity == resting:
		p.atRest++
	case p.started:
		p.atWork++
	}
}

func (p *prober) hangs() bool {
	return p.atRest >= max(hangSamples, 3*p.atWork) || p.atRest+p.atWork >= maxSamples
}
