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
	Time    time.Time
	Path    string
	Level   zapcore.Level
	Message string // with the fields appended as key=value
}

// Query selects entries.
type Query struct {
	Path     string        // this path and all beneath it
	MinLevel zapcore.Level // the zero value is Info
	Tail     int           // how many past entries: all if negative, none if zero
	Follow   bool          // go on with new entries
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
	r := record{Entry: e, serial: t.written}
	if t.backlogs[e.Path] == nil {
		t.backlogs[e.Path] = &queue{}
	}
	t.backlogs[e.Path].push(r, backlogBytes)
	for f := range t.followers {
		if e.Level < f.query.MinLevel || !f.query.covers(e.Path) {
			continue
		}
		f.missed += f.unread.push(r, followerBytes)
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
		f := &follower{query: q, wake: make(chan struct{}, 1)}
		past := t.subscribe(f)
		defer t.unsubscribe(f)

		slices.SortFunc(past, func(a, b record) int { return cmp.Compare(a.serial, b.serial) })
		if q.Tail >= 0 {
			past = past[max(0, len(past)-q.Tail):]
		}
		for _, r := range past {
			if ctx.Err() != nil || !yield(r.Entry) {
				return
			}
		}
		for q.Follow && ctx.Err() == nil {
			e, ok := t.next(f)
			if !ok {
				select {
				case <-f.wake:
				case <-ctx.Done():
				}
			} else if !yield(e) {
				return
			}
		}
	}
}

// subscribe returns the past records that f's query selects, unsorted, and
// queues the later ones for f if it follows.
func (t *Tree) subscribe(f *follower) []record {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.query.Follow {
		t.followers[f] = struct{}{}
	}
	var past []record
	for path, backlog := range t.backlogs {
		if !f.query.covers(path) {
			continue
		}
		for _, r := range backlog.records {
			if r.Level >= f.query.MinLevel {
				past = append(past, r)
			}
		}
	}
	return past
}

func (t *Tree) unsubscribe(f *follower) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.followers, f)
}

func (t *Tree) next(f *follower) (Entry, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(f.unread.records) == 0 {
		return Entry{}, false
	}
	if f.missed == 0 {
		return f.unread.pop().Entry, true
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
