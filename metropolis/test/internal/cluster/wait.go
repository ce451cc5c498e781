package cluster

import (
	"fmt"
	"sync"
	"testing"
	"time"
)

const (
	// patience bounds each command and each wait. It is meant to be reached only by a hang.
	patience = 2 * time.Minute
	// pause is the least time between attempts.
	pause = 100 * time.Millisecond
)

// Eventually waits for check to return nil, or ends the test with its last error.
func Eventually(t *testing.T, what string, check func() error) {
	t.Helper()
	Poll(t, what, patience, pause, check)
}

// restAfter is longer after a costly attempt, such as one that starts a program, to leave the processors to the clusters.
func restAfter(attempt time.Time) time.Duration { return min(8*time.Since(attempt), time.Second) }

// Poll is Eventually with a patience and a least pause of the caller's.
func Poll(t *testing.T, what string, patience, pause time.Duration, check func() error) {
	t.Helper()
	for began := time.Now(); ; {
		attempt := time.Now()
		err := check()
		if err == nil {
			return
		}
		if time.Since(began) > patience {
			t.Fatalf("timed out waiting for %s: %v", what, err)
		}
		time.Sleep(max(pause, restAfter(attempt)))
	}
}

// Load is work that goes on in the background while a test breaks things.
type Load struct {
	stop func()

	mu          sync.Mutex // guards the fields below
	tally       Tally
	lastSuccess time.Time
}

// Tally is how a Load has fared.
type Tally struct {
	Successes  int
	Failures   []error
	LongestGap time.Duration // without a success
}

// StartLoad repeats work until Finish, or the end of the test. It returns once work has succeeded,
// and counts from then.
func StartLoad(t *testing.T, work func() error) *Load {
	t.Helper()
	Eventually(t, "the load's first success", work)
	done := make(chan struct{})
	var running sync.WaitGroup
	l := &Load{lastSuccess: time.Now(), stop: sync.OnceFunc(func() {
		close(done)
		running.Wait()
	})}
	running.Go(func() {
		for rest := pause; ; {
			select {
			case <-done:
				return
			case <-time.After(rest):
			}
			attempt := time.Now()
			err := work()
			l.record(err)
			// To rest after a failure would lengthen the gap that is being measured.
			if rest = pause; err == nil {
				rest = max(pause, restAfter(attempt)/2)
			}
		}
	})
	t.Cleanup(l.stop)
	return l
}

func (l *Load) record(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if err != nil {
		l.tally.Failures = append(l.tally.Failures, fmt.Errorf("at %s: %w", now.UTC().Format("15:04:05.000"), err))
		return
	}
	l.tally.Successes++
	l.tally.LongestGap = max(l.tally.LongestGap, now.Sub(l.lastSuccess))
	l.lastSuccess = now
}

func (l *Load) snapshot() Tally {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tally
}

// Finish stops the load once an attempt begun after this call has succeeded, so that no gap is
// left unmeasured.
func (l *Load) Finish(t *testing.T) Tally {
	t.Helper()
	want := l.snapshot().Successes + 2 // the next may be under way already
	Eventually(t, "the load to succeed again", func() error {
		if now := l.snapshot(); now.Successes < want {
			return fmt.Errorf("its last failures are %v", now.Failures[max(0, len(now.Failures)-3):])
		}
		return nil
	})
	l.stop()
	return l.snapshot()
}
