package consensus

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bbolterrors "go.etcd.io/bbolt/errors"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/snap"
	"go.etcd.io/etcd/server/v3/lease/leasepb"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// Inspector is the name under which this program runs [Inspect].
	Inspector    = "etcd-inspect"
	positionFlag = "--position"

	exitUnsure  = 1
	exitDamaged = 2 // also that of a Go program that panics or faults
)

// findDamage says what is wrong with a stopped member's data, or nothing if it finds no fault.
func findDamage(ctx context.Context, dir string) string {
	err := RunApart(ctx, nil, Inspector, dir)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == exitDamaged {
		return "reading it fails: " + err.Error()
	}
	if err != nil && ctx.Err() == nil {
		supervisor.Log(ctx).Warn("etcd's data could not be inspected", zap.Error(err))
	}
	return ""
}

// readLogPosition returns where a member's log ends, or nil if that cannot be read. The member may be running.
func readLogPosition(ctx context.Context, dir string) *pb.LogPosition {
	var output bytes.Buffer
	_ = RunApart(ctx, &output, Inspector, positionFlag, dir) // After a failure there is nothing to scan.
	var position pb.LogPosition
	if _, err := fmt.Fscan(&output, &position.Term, &position.Index); err != nil {
		return nil
	}
	return &position
}

// Inspect reads all that etcd will need from the data directory in args, or with positionFlag prints
// the term and index at which its log ends. It changes nothing, and returns an exit status.
func Inspect(args []string) int {
	var err error
	switch {
	case len(args) == 1:
		err = inspect(args[0])
	case len(args) == 2 && args[0] == positionFlag:
		var last *pb.LogPosition
		if _, last, err = readLog(datadir.ToWALDir(args[1])); err == nil {
			fmt.Println(last.GetTerm(), last.GetIndex())
		}
	default:
		fmt.Fprintf(os.Stderr, "usage: %s [%s] DIRECTORY\n", Inspector, positionFlag)
		return exitUnsure
	}
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, err)
	// A machine that is short of memory or descriptors says nothing about the data.
	errno, refused := errors.AsType[syscall.Errno](err)
	if refused && errno != syscall.EIO && errno != syscall.ENOENT || errors.Is(err, bbolterrors.ErrTimeout) {
		return exitUnsure
	}
	return exitDamaged
}

func inspect(dir string) error {
	first, last, err := readLog(datadir.ToWALDir(dir))
	if err != nil {
		return fmt.Errorf("the log: %w", err)
	}
	progress, members, err := readDatabase(datadir.ToBackendFileName(dir))
	if err != nil {
		return fmt.Errorf("the database: %w", err)
	}
	// A follower applies what the others have committed while it is still writing that to its own log.
	// After a power cut the leader sends it again. An only member commits nothing that it has not synced.
	applied := progress.GetIndex()
	if applied > last.GetIndex() && members < 2 {
		return fmt.Errorf("the log ends at entry %d, and the database has applied %d", last.GetIndex(), applied)
	}
	if applied < first {
		// A member that was stopped while it took in the leader's database finishes that as it starts.
		if _, err := snap.New(zap.NewNop(), datadir.ToSnapDir(dir)).DBFilePath(first); err != nil {
			return fmt.Errorf("the database ends at entry %d, and the log starts after %d", applied, first)
		}
	}
	return nil
}

// readLog returns the index of the log's last snapshot, and its last entry. It passes over a torn last
// record, which a power cut leaves and etcd mends.
func readLog(dir string) (first uint64, last *pb.LogPosition, err error) {
	snapshots, err := wal.ValidSnapshotEntries(zap.NewNop(), dir)
	if err != nil {
		return 0, nil, err
	}
	if len(snapshots) == 0 {
		return 0, nil, errors.New("its beginning is lost")
	}
	start := snapshots[len(snapshots)-1]
	log, err := wal.OpenForRead(zap.NewNop(), dir, start)
	if err != nil {
		return 0, nil, err
	}
	defer func() { _ = log.Close() }()
	_, _, entries, err := log.ReadAll()
	if errors.Is(err, wal.ErrSnapshotNotFound) {
		err = nil // etcd starts all the same.
	}
	last = &pb.LogPosition{Term: start.GetTerm(), Index: start.GetIndex() + uint64(len(entries))}
	if len(entries) > 0 {
		last.Term = entries[len(entries)-1].GetTerm()
	}
	return start.GetIndex(), last, err
}

// readDatabase returns the last log entry that the database has applied, and how many members it knows of.
func readDatabase(path string) (applied *pb.LogPosition, members int, err error) {
	if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		return nil, 0, errors.New("it is gone")
	}
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return nil, 0, err
	}
	defer func() { _ = db.Close() }()
	err = db.View(func(tx *bbolt.Tx) error {
		var fault error
		for fault = range tx.Check() { // It must run to its end before the transaction does.
		}
		if fault != nil {
			return fault
		}
		applied = &pb.LogPosition{Term: readCounter(tx, schema.MetaTermKeyName), Index: readCounter(tx, schema.MetaConsistentIndexKeyName)}
		return errors.Join(
			forEach(tx.Bucket(schema.Members.Name()), func(_, _ []byte) error { members++; return nil }),
			forEach(tx.Bucket(schema.Key.Name()), func(revision, value []byte) error {
				mvcc.BytesToRev(revision) // It panics at what is none.
				return proto.Unmarshal(value, &mvccpb.KeyValue{})
			}),
			forEach(tx.Bucket(schema.Lease.Name()), func(_, value []byte) error { return proto.Unmarshal(value, &leasepb.Lease{}) }),
		)
	})
	return applied, members, err
}

func readCounter(tx *bbolt.Tx, key []byte) uint64 {
	if meta := tx.Bucket(schema.Meta.Name()); meta != nil && meta.Get(key) != nil {
		return binary.BigEndian.Uint64(meta.Get(key))
	}
	return 0
}

// forEach allows for a bucket that a member, stopped in its first moments, has yet to make.
func forEach(bucket *bbolt.Bucket, visit func(key, value []byte) error) error {
	if bucket == nil {
		return nil
	}
	return bucket.ForEach(visit)
}
