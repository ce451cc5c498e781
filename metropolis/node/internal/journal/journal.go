// Package journal keeps a node's log on its disk, and reads it as one with what is in memory.
//
//	logtree ─► Run ─┬─► audit/ ─┐
//	   │            └─► node/ ──┼─► Read
//	   └────────────────────────┘
//
// The audit log has a shelf of its own, so that no noisy service pushes it out. Nothing that logs waits
// for the disk: lines that a full or slow one does not take are counted, and stay in memory for a while.
package journal

import (
	"context"
	"errors"
	"path/filepath"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

// Dir is on the workloads' partition, so logs take none of etcd's room.
const Dir = "/var/lib/metropolis/logs"

const (
	// AuditPath is where a controller logs what its apiserver was asked.
	AuditPath = "roleserver.controller.audit"
	// patience is how long a reader, or a node that goes down, waits for a disk that hangs.
	patience = 2 * time.Second
)

// A Journal is safe for concurrent use. Until Run has begun, it has only what is in memory.
type Journal struct {
	tree        *logtree.Tree
	node, audit shelf

	// base is the last serial of earlier node processes. On disk, the tree's own are counted from it.
	base event.Value[uint64]
	// writingSince is when the write that is under way began.
	writingSince atomic.Pointer[time.Time]
	lost         atomic.Uint64

	// Only the writer uses these.
	seen, told uint64
	toldAt     time.Time
}

// New returns the journal of tree in dir, which it does not touch yet.
func New(tree *logtree.Tree, dir string) *Journal {
	return &Journal{tree: tree, node: shelf{dir: filepath.Join(dir, "node")}, audit: shelf{dir: filepath.Join(dir, "audit")}}
}

// Logger returns one that writes at a path of the tree.
func (j *Journal) Logger(path string) *zap.Logger { return j.tree.Logger(path) }

// Run is the service that writes. Start it first, so that it stops last and has every other's last words.
func (j *Journal) Run(ctx context.Context) error {
	metrics.Offer(ctx, func(_ context.Context, page metrics.Page) {
		page.Counter("metropolis_log_lines_lost_total", "Log lines that the disk was too full or too slow for.", float64(j.lost.Load()))
	})
	return UnlessDiskHangs(ctx, j.write)
}

// UnlessDiskHangs runs a service that uses the disk, and leaves it behind if it has not stopped soon after ctx.
func UnlessDiskHangs(ctx context.Context, run supervisor.Service) error {
	stopped := make(chan error, 1)
	go func() { stopped <- run(ctx) }()
	select {
	case err := <-stopped:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-stopped:
		return err
	case <-time.After(patience):
		return ctx.Err()
	}
}

func (j *Journal) write(ctx context.Context) error {
	if _, known := j.base.Lookup(); !known {
		node, nodeErr := j.node.lastSerial()
		audit, auditErr := j.audit.lastSerial()
		if err := errors.Join(nodeErr, auditErr); err != nil {
			return err
		}
		j.base.Set(max(node, audit))
	}
	supervisor.Healthy(ctx)
	log, unwritten := supervisor.Log(ctx), logtree.Query{MinLevel: zapcore.DebugLevel, Tail: -1, Follow: true}
	for e := range j.tree.Read(ctx, unwritten) {
		j.add(e, log)
	}
	unwritten.Follow = false
	for e := range j.tree.Read(context.WithoutCancel(ctx), unwritten) {
		j.add(e, log)
	}
	return errors.Join(ctx.Err(), j.node.close(), j.audit.close())
}

// add tells of a loss at most once a minute. A nearly full disk takes some lines and not others, so
// each telling could cause the next.
func (j *Journal) add(e logtree.Entry, log *zap.Logger) {
	if e.Serial <= j.seen {
		return
	}
	missed, to := e.Serial-j.seen-1, &j.node
	if e.Path == AuditPath {
		to = &j.audit
	}
	j.seen = e.Serial
	e.Serial += j.base.Get()

	j.writingSince.Store(new(time.Now()))
	err := to.append(e)
	j.writingSince.Store(nil)

	if err != nil {
		missed++
	}
	if lost := j.lost.Add(missed); lost > j.told && time.Since(j.toldAt) >= time.Minute {
		log.Warn("the log on disk has a gap", zap.Uint64("lost_since_start", lost), zap.Error(err))
		// One that may not have reached the disk either is repeated.
		if j.toldAt = time.Now(); err == nil {
			j.told = lost
		}
	}
}

func (j *Journal) diskHangs() bool {
	since := j.writingSince.Load()
	return since != nil && time.Since(*since) > patience
}
