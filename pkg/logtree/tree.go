// Package logtree keeps a program's recent log lines in memory, under
// dot-separated paths such as "roleserver.worker.kubelet". "" is the root.
//
// Each path has a bounded backlog of its own, so a noisy service evicts only
// its own lines. A writer never waits for a reader: a follower that falls
// behind loses lines and is told how many. Every message is one line of
// printable UTF-8, and so is safe to show on a terminal.
package logtree

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Entry is one log line.
type Entry struct {
	// Serial counts the writes from 1, since clocks step. It is 0 in a warning of missed lines.
	Serial  uint64
	Time    time.Time
	Path    string
	Level   zapcore.Level
	Message string // with the fields appended as key=value
}

// Query selects entries.
type Query struct {
	Path     string        // this path and all beneath it
	MinLevel zapcore.Level // the zero value is Info
	Text     string        // is in the message, in any letter case
	Since    time.Time     // no past entry is from before this
	Tail     int           // how many past entries: all if negative, none if zero
	Follow   bool          // go on with new entries
}

// Selects reports whether a past entry is one for q, if Tail reaches it.
func (q Query) Selects(e Entry) bool { return q.matches(e) && !e.Time.Before(q.Since) }

func (q Query) matches(e Entry) bool {
	return e.Level >= q.MinLevel && q.covers(e.Path) && (q.Text == "" || strings.Contains(strings.ToLower(e.Message), strings.ToLower(q.Text)))
}

func (q Query) covers(path string) bool {
	rest, ok := strings.CutPrefix(path, q.Path)
	return ok && (q.Path == "" || rest == "" || rest[0] == '.')
}

// Tree is a set of logs. It is safe for concurrent use.
type Tree struct {
	mu        sync.Mutex // guards the fields below, and each follower's queue and count
	written   uint64
	backlogs  map[string]*queue
	followers map[*follower]struct{}
}

// A follower is a Read that waits for new entries.
type follower struct {
	query  Query
	wake   chan struct{}
	unread queue
	missed int // entries dropped from the front of unread
}

// New returns an empty Tree.
func New() *Tree {
	return &Tree{backlogs: map[string]*queue{}, followers: map[*follower]struct{}{}}
}

// Logger returns a logger that writes every level at path. Its Named method
// descends the tree. Backlogs are never freed, so keep to a fixed set of paths.
func (t *Tree) Logger(path string) *zap.Logger {
	return zap.New(&core{tree: t, path: path})
}

// Join returns the path of name beneath parent.
func Join(parent, name string) string {
	if parent == "" || name == "" {
		return parent + name
	}
	return parent + "." + name
}

func (t *Tree) write(e Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.written++
	e.Serial = t.written
	if t.backlogs[e.Path] == nil {
		t.backlogs[e.Path] = &queue{}
	}
	t.backlogs[e.Path].push(e, backlogBytes)
	for f := range t.followers {
		if !f.query.matches(e) {
			continue
		}
		f.missed += f.unread.push(e, followerBytes)
		select {
		case f.wake <- struct{}{}:
		default:
		}
	}
}

// Read yields the entries that q selects in the order they were written, with
// no gap or repeat between the past ones and the new. Where a follower has lost
// entries, it gets a warning that counts them, whatever its MinLevel.
// The sequence ends with ctx.
func (t *Tree) Read(ctx context.Context, q Query) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		s := t.Subscribe(q)
		defer s.Close()
		for _, e := range s.Past {
			if ctx.Err() != nil || !yield(e) {
				return
			}
		}
		s.Later(ctx)(yield)
	}
}

// A Subscription is a Read in two parts, for a caller that has more of the past.
type Subscription struct {
	Past []Entry
	// Written is the serial after which Later begins.
	Written uint64

	tree     *Tree
	follower *follower
}

// Subscribe holds the new entries for a query that follows, from now until Close.
func (t *Tree) Subscribe(q Query) *Subscription {
	s := &Subscription{tree: t, follower: &follower{query: q, wake: make(chan struct{}, 1)}}
	s.Past, s.Written = t.subscribe(s.follower)
	s.Past = slices.DeleteFunc(s.Past, func(e Entry) bool { return !q.Selects(e) })
	slices.SortFunc(s.Past, func(a, b Entry) int { return cmp.Compare(a.Serial, b.Serial) })
	if q.Tail >= 0 {
		s.Past = s.Past[max(0, len(s.Past)-q.Tail):]
	}
	return s
}

// Later yields the new entries until ctx ends, or none if the query does not follow.
func (s *Subscription) Later(ctx context.Context) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		for s.follower.query.Follow && ctx.Err() == nil {
			e, ok := s.tree.next(s.follower)
			if !ok {
				select {
				case <-s.follower.wake:
				case <-ctx.Done():
				}
			} else if !yield(e) {
				return
			}
		}
	}
}

// Close frees what is held for s.
func (s *Subscription) Close() {
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	delete(s.tree.followers, s.follower)
}

// subscribe returns the past entries at the path of f's query, unsorted, and
// queues the later ones for f if it follows.
func (t *Tree) subscribe(f *follower) (past []Entry, written uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.query.Follow {
		t.followers[f] = struct{}{}
	}
	for path, backlog := range t.backlogs {
		if !f.query.covers(path) {
			continue
		}
		past = append(past, backlog.records...)
	}
	return past, t.written
}

func (t *Tree) next(f *follower) (Entry, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(f.unread.records) == 0 {
		return Entry{}, false
	}
	if f.missed == 0 {
		return f.unread.pop(), true
	}
	gap := Entry{
		Time:    f.unread.records[0].Time,
		Path:    f.query.Path,
		Level:   zapcore.WarnLevel,
		Message: fmt.Sprintf("missed %d lines: this reader is too slow", f.missed),
	}
	f.missed = 0
	return gap, true
}
