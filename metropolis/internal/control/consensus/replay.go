package consensus

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"

	pb "metropolis.local/proto/metropolis/v1"
)

// replay brings the database in a member's data up to the end of its log, and then calls use with the
// only member of it. On its own the database lacks the last writes, although they were acknowledged.
func replay(ctx context.Context, dir string, log *zap.Logger, use func(*clientv3.Client) error) error {
	applied, _, err := readDatabase(datadir.ToBackendFileName(dir))
	if err != nil {
		return fmt.Errorf("read etcd's database: %w", err)
	}
	if err := commitLog(datadir.ToWALDir(dir), applied, log); err != nil {
		return fmt.Errorf("read etcd's log: %w", err)
	}
	config := offline(dir, "replay", log)
	config.ForceNewCluster = true
	// A member is ready once it has applied an entry of its own, which follows all the others.
	return withEtcd(ctx, config, func(client *clientv3.Client, _ uint64) error { return use(client) })
}

// commitLog marks every entry of a log as committed, as this member would on being elected.
// A forced new cluster drops those that are not, yet the last leader may have acknowledged them
// without living to tell this member. Empty entries stand in for any that only the database has.
func commitLog(dir string, applied *pb.LogPosition, log *zap.Logger) (err error) {
	// A power cut can tear the last record. Any other damage is for ReadAll to name.
	wal.Repair(log, dir)
	starts, err := wal.ValidSnapshotEntries(log, dir)
	if err != nil {
		return err
	}
	if len(starts) == 0 {
		return wal.ErrSnapshotNotFound
	}
	start := starts[len(starts)-1]
	w, err := wal.Open(log, dir, start)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	_, state, entries, err := w.ReadAll()
	if err != nil {
		return err
	}
	last, term := start.GetIndex()+uint64(len(entries)), max(state.GetTerm(), applied.GetTerm())
	var filler []*raftpb.Entry
	for index := last + 1; index <= applied.GetIndex(); index++ {
		filler = append(filler, &raftpb.Entry{Term: &term, Index: new(index)})
	}
	state.Term, state.Commit = &term, new(max(last, applied.GetIndex()))
	return w.Save(state, filler)
}
