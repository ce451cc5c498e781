// Package supervisor runs a program as a tree of named services.
//
// A service is a function that works until its context ends. If it fails or
// panics it is run again after a pause, so it needs no retry loop of its own.
// If it returns nil it is done.
//
//	Starting ──► Healthy ──► Stopping ──► Done     it returned nil
//	   ▲                        ├───────► Stopped  it was told to stop
//	   └─────── Backoff ◄───────┘                  it failed
//
// A service can go from Healthy to [Unready] and back, as a [Process] does with its probes.
//
// A service starts children with [Start]. They outlive its context, so it can
// use them while it winds down. Once it has returned they are stopped one by
// one, last first, and only then is it run again or counted as ended. Two runs
// of a service, or of anything beneath it, therefore never overlap.
//
// A service's path in the tree is also its path in the log tree. [Log],
// [Healthy], [Note] and [Offer] do nothing outside a tree, so a service that
// starts no children can be called like any function.
package supervisor

import (
	"context"
	"strings"
	"sync"
	"time"

	"metropolis.local/pkg/logtree"
)

// Service is a unit of supervised work. It must return once ctx ends.
type Service = func(ctx context.Context) error

// State is where a service is in its life.
type State int

// The states of a service.
const (
	StateStarting State = iota // running, and not yet healthy
	StateHealthy               // running, and has called Healthy
	StateIdle                  // a While whose condition does not hold
	StateDone                  // returned nil
	StateBackoff               // failed, and waits to run again
	StateStopping              // it or its children are winding down
	StateStopped               // ended for good without being done
	StateUnready               // was healthy, and cannot do its work just now
)

var stateNames = []string{"starting", "healthy", "idle", "done", "backoff", "stopping", "stopped", "unready"}

func (s State) String() string { return stateNames[s] }

// Status describes a service at one moment. Its texts are single printable lines.
type Status struct {
	Path       string // "" for the root
	State      State
	Since      time.Time // when it entered State
	Restarts   int       // how often it has been run again after a failure
	LastError  string    // the latest failure, kept after it recovers
	Note       string    // see Note
	WaitingFor string    // see WaitingFor
	// Failures holds the times of the latest failures, oldest first. Those yet to happen are zero, and come first.
	Failures [4]time.Time
}

// Within reports whether the service is the one at path, or beneath it.
func (s Status) Within(path string) bool {
	return path == "" || strings.HasPrefix(s.Path+".", path+".")
}

// Tree is a root service and all that it starts.
type Tree struct {
	logs *logtree.Tree
	root *Child

	mu    sync.Mutex // guards fatal, every Child's children and offers, and every scope's closed
	fatal error
}

// New returns a Tree whose services log to logs.
func New(logs *logtree.Tree) *Tree {
	t := &Tree{logs: logs}
	t.root = t.newChild("")
	return t
}

// Run supervises root until ctx ends or root is done, and returns nil; or until
// a service returns a [Fatal] error, and returns that. Either way every service
// has stopped by then. A Tree runs once.
func (t *Tree) Run(ctx context.Context, root Service) error {
	ctx, t.root.cancel = context.WithCancel(ctx)
	t.root.supervise(ctx, root)
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.fatal
}

// Snapshot lists the services, each followed by its children in the order
// they were started.
func (t *Tree) Snapshot() []Status { return t.root.Snapshot() }

// Snapshot lists the child and all beneath it, as [Tree.Snapshot] does.
func (c *Child) Snapshot() []Status {
	c.tree.mu.Lock()
	defer c.tree.mu.Unlock()
	return c.appendStatuses(nil)
}

func (c *Child) appendStatuses(list []Status) []Status {
	list = append(list, c.status.Get())
	for _, child := range c.children {
		list = child.appendStatuses(list)
	}
	return list
}

// Fatal marks err as one that no retry can mend. A service that returns it,
// wrapped or not, ends the whole tree, unless it had already been told to stop.
// Fatal(nil) is nil.
func Fatal(err error) error {
	if err == nil {
		return nil
	}
	return fatalError{err}
}

type fatalError struct{ error }

func (e fatalError) Unwrap() error { return e.error }

// abort stops the tree. The first cause is the one that Run returns.
func (t *Tree) abort(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fatal == nil {
		t.fatal = cause
	}
	t.root.cancel()
}
