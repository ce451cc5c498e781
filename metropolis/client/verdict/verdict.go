// Package verdict judges a node's services. It has the one definition of each condition, by which the
// node's status, its console, `cluster health`, a rollout and an update's trial all go.
package verdict

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// A service may be in a crash loop once all its Failures lie within loopTime.
	loopTime = 10 * time.Minute
	// StartTimeout is how long a service may take to start, or to come back.
	StartTimeout = 3 * time.Minute
	// SteadyTime is how long services must have been up to count as started.
	SteadyTime = 3 * time.Second
	// maxRestarts is more than a crash loop takes, since what Failure decides cannot be taken back.
	maxRestarts = 6
)

// State is where a service is in its life.
type State string

// The states.
const (
	StateStarting State = "starting"
	StateHealthy  State = "healthy"
	StateUnready  State = "unready"
	StateIdle     State = "idle"
	StateDone     State = "done"
	StateBackoff  State = "backoff"
	StateStopping State = "stopping"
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
	Path      string // empty for the root
	State     State
	Since     time.Time // when it entered State
	Restarts  int
	LastError string
	Note      string
	// WaitingFor is known only on the node itself.
	WaitingFor string
	// Failures holds the times of the latest, oldest first. Those yet to happen are zero, and come first.
	Failures  [4]time.Time
	Condition Condition
}

// A Verdict is a tree or a subtree at one moment. Each parent comes before its children.
type Verdict []Service

// Judge sets the condition of each service. now is by the node's clock.
func Judge(services []Service, now time.Time) Verdict {
	for i, s := range services {
		services[i].Condition = conditionOf(s, now)
	}
	return services
}

// Of is Judge for services as the API shows them.
func Of(statuses []*pb.ServiceStatus, now time.Time) Verdict {
	services := make([]Service, len(statuses))
	for i, status := range statuses {
		s := &services[i]
		s.Path, s.State, s.Since = status.GetPath(), State(status.GetState()), status.GetSince().AsTime()
		s.Restarts, s.LastError, s.Note = int(status.GetRestarts()), status.GetLastError(), status.GetNote()
		for _, failed := range status.GetFailures() {
			s.Failures = [4]time.Time(append(s.Failures[1:], failed.AsTime()))
		}
	}
	return Judge(services, now)
}

func conditionOf(s Service, now time.Time) Condition {
	switch {
	case s.State == StateIdle, s.State == StateDone:
		return Ready
	case crashLoops(s, now):
		return CrashLooping
	case s.State == StateHealthy:
		return Ready
	case s.State == StateUnready:
		return Unready
	case now.Sub(s.Since) >= StartTimeout:
		return Stuck
	}
	return Pending
}

// crashLoops counts a service that is up again until it has lasted twice as long as its shortest
// recent run. So a burst of retries is soon forgotten, and a program that crashes every minute is not.
func crashLoops(s Service, now time.Time) bool {
	if now.Sub(s.Failures[0]) > loopTime {
		return false
	}
	shortest := loopTime
	for i, failed := range s.Failures[1:] {
		shortest = min(shortest, failed.Sub(s.Failures[i]))
	}
	return s.State != StateHealthy || now.Sub(s.Failures[len(s.Failures)-1]) < 2*shortest
}

// Up reports whether the service is healthy, idle or done at this moment.
func (s Service) Up() bool {
	return s.State == StateHealthy || s.State == StateIdle || s.State == StateDone
}

// Within reports whether the service is the one at path, or beneath it.
func (s Service) Within(path string) bool {
	return path == "" || strings.HasPrefix(s.Path+".", path+".")
}

// Failing reports whether the service needs more than time.
func (s Service) Failing() bool { return s.Condition >= Stuck }

// Describe says in a sentence what state the service is in, and why.
func (s Service) Describe() string {
	text := s.Path + " is " + string(s.State)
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

// Unsteady returns the services that have yet to be up for SteadyTime.
func (v Verdict) Unsteady(now time.Time) Verdict {
	return v.Where(func(s Service) bool {
		return !s.Up() || s.State == StateHealthy && now.Sub(s.Since) < SteadyTime
	})
}

// Failure says why these services, unsteady after a wait, are not expected to come up. It is empty while they may.
func (v Verdict) Failure(waited time.Duration) string {
	for _, s := range v {
		if s.State == StateBackoff && s.Restarts >= maxRestarts {
			return fmt.Sprintf("%s keeps failing: %s", s.Path, s.LastError)
		}
	}
	if len(v) == 0 || waited < StartTimeout {
		return ""
	}
	s := v.Culprit()
	return fmt.Sprintf("%s is not up after %s: %s", s.Path, StartTimeout, cmp.Or(s.Note, s.LastError, string(s.State)))
}
