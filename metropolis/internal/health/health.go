// Package health judges a node's services. It has the one definition of each condition, by which the
// node's status, its console, `cluster health`, a rollout and an update's trial all go.
package health

import (
	"cmp"
	"slices"
	"time"

	"metropolis.local/pkg/supervisor"
)

const (
	// A service may be in a crash loop once its last failures, all that a Status holds, lie within loopTime.
	loopTime = 10 * time.Minute
	// StartTimeout is how long a service may take to start, or to come back.
	StartTimeout = 3 * time.Minute
)

// Condition is how a service is now.
type Condition int

// The conditions. The last three are failing.
const (
	Ready        Condition = iota // healthy, idle or done
	Pending                       // on its way up or down
	Stuck                         // pending for StartTimeout
	Unready                       // it runs, and fails its probes or cannot do its work
	CrashLooping                  // it keeps failing, even if it is up at this moment
)

// Service is a service with its condition.
type Service struct {
	supervisor.Status
	Condition Condition
}

// A Verdict is a tree or a subtree at one moment. Each parent comes before its children.
type Verdict []Service

// Judge takes a snapshot, and the time by the same clock.
func Judge(snapshot []supervisor.Status, now time.Time) Verdict {
	verdict := make(Verdict, len(snapshot))
	for i, s := range snapshot {
		verdict[i] = Service{s, conditionOf(s, now)}
	}
	return verdict
}

func conditionOf(s supervisor.Status, now time.Time) Condition {
	switch {
	case s.State == supervisor.StateIdle, s.State == supervisor.StateDone:
		return Ready
	case crashLoops(s, now):
		return CrashLooping
	case s.State == supervisor.StateHealthy:
		return Ready
	case s.State == supervisor.StateUnready:
		return Unready
	case now.Sub(s.Since) >= StartTimeout:
		return Stuck
	}
	return Pending
}

// crashLoops counts a service that is up again until it has lasted twice as long as its shortest
// recent run. So a burst of retries is soon forgotten, and a program that crashes every minute is not.
func crashLoops(s supervisor.Status, now time.Time) bool {
	if now.Sub(s.Failures[0]) > loopTime {
		return false
	}
	shortest := loopTime
	for i, failed := range s.Failures[1:] {
		shortest = min(shortest, failed.Sub(s.Failures[i]))
	}
	return s.State != supervisor.StateHealthy || now.Sub(s.Failures[len(s.Failures)-1]) < 2*shortest
}

// Up reports whether the service is healthy, idle or done at this moment.
func (s Service) Up() bool {
	return s.State == supervisor.StateHealthy || s.State == supervisor.StateIdle || s.State == supervisor.StateDone
}

// Failing reports whether the service needs more than time.
func (s Service) Failing() bool { return s.Condition >= Stuck }

// Describe says in a sentence what state the service is in, and why.
func (s Service) Describe() string {
	text := s.Path + " is " + s.State.String()
	if why := cmp.Or(s.Note, s.LastError); why != "" {
		text += " (" + why + ")"
	}
	return text
}

// Where returns the services for which keep holds.
func (v Verdict) Where(keep func(Service) bool) Verdict {
	return slices.DeleteFunc(slices.Clone(v), func(s Service) bool { return !keep(s) })
}

// Within returns the subtree at path.
func (v Verdict) Within(path string) Verdict {
	return v.Where(func(s Service) bool { return s.Within(path) })
}

// Down returns the services that are not up.
func (v Verdict) Down() Verdict { return v.Where(func(s Service) bool { return !s.Up() }) }

// Culprit follows the first service down to its deepest descendant in v, since a parent mostly
// waits for a child. v must not be empty.
func (v Verdict) Culprit() Service {
	culprit := v[0]
	for _, s := range v {
		if s.Within(culprit.Path) {
			culprit = s
		}
	}
	return culprit
}
