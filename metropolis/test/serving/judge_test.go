package serving

import (
	"errors"
	"slices"
	"sync"
	"testing"
	"time"
)

const (
	clock = "15:04:05.000"
	// pace is the time between a client's requests. None waits for the one before.
	pace = 200 * time.Millisecond
	// steady is how many requests in a row show that a client is served.
	steady = 5
)

// A need is what a request depends on. A fault has a budget for each.
type need int

const (
	// holder is an address that is served by its holder's own pod.
	holder need = iota
	// endpoint is a Service that may pick a pod on any worker.
	endpoint
	nameServer
	// policy has no budget under any fault.
	policy
)

// An allowance excuses the requests that were under way at some time from began to until.
type allowance struct {
	need         need
	began, until time.Time
}

// untilSettled is the budget of a fault for which the manual promises nothing.
const untilSettled = time.Hour

type budgets map[need]time.Duration

// strike runs what begins a fault. The budgets count from when it has.
func (r *run) strike(b budgets, f func()) {
	began := time.Now()
	f()
	for n, budget := range b {
		r.allowances = append(r.allowances, allowance{n, began, time.Now().Add(budget)})
	}
}

type attempt struct {
	began, ended time.Time
	err          error
}

// A client makes one kind of request throughout a run.
type client struct {
	name    string
	need    need
	request func() error

	judged, failed int

	mu       sync.Mutex // guards attempts
	attempts []*attempt // those not yet judged, in the order they began
}

func (c *client) start(t *testing.T) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		for tick := time.Tick(pace); t.Context().Err() == nil; <-tick {
			a := &attempt{began: time.Now()}
			c.mu.Lock()
			c.attempts = append(c.attempts, a)
			c.mu.Unlock()
			running.Go(func() {
				err := c.request()
				c.mu.Lock()
				defer c.mu.Unlock()
				a.ended, a.err = time.Now(), err
			})
		}
	})
}

// ended returns the attempts before the first that is still under way. The caller holds mu.
func (c *client) ended() []*attempt {
	if i := slices.IndexFunc(c.attempts, func(a *attempt) bool { return a.ended.IsZero() }); i >= 0 {
		return c.attempts[:i]
	}
	return c.attempts
}

// steadySince returns nil if the last few requests began after a moment, and succeeded.
func (c *client) steadySince(moment time.Time) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ended := c.ended()
	if len(ended) < steady || ended[len(ended)-steady].began.Before(moment) {
		return errors.New("too few requests have ended")
	}
	for _, a := range ended[len(ended)-steady:] {
		// A policy that lets a connection through is for judge to report.
		if c.need != policy {
			err = errors.Join(err, a.err)
		}
	}
	return err
}

// judge reports each failure that nothing excuses, and returns how long after its fault the last excused one began.
func (c *client) judge(t *testing.T, fault string, allowances []allowance) (longest time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ended := c.ended()
	c.attempts, c.judged = c.attempts[len(ended):], c.judged+len(ended)
	for _, a := range ended {
		if a.err == nil {
			continue
		}
		c.failed++
		i := slices.IndexFunc(allowances, func(w allowance) bool { return w.need == c.need && a.ended.After(w.began) && a.began.Before(w.until) })
		if i < 0 {
			t.Errorf("violation: %s: %s: at %s: %v", fault, c.name, a.began.UTC().Format(clock), a.err)
		} else {
			longest = max(longest, a.began.Sub(allowances[i].began))
		}
	}
	return longest
}
