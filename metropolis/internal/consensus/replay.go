package consensus

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
)

// replay brings the database in a member's data up to the end of its log, and returns its path.
// On its own the database lacks the last writes, although they were acknowledged.
func replay(ctx context.Context, dir, nodeID string, log *zap.Logger) (string, error) {
	if err := commitLog(datadir.ToWALDir(dir), log); err != nil {
		return "", fmt.Errorf("read etcd's log: %w", err)
	}
	config := offline(dir, nodeID, log)
	config.ForceNewCluster = true
	// A member is ready once it has applied an entry of its own, which follows all the others.
	return datadir.ToBackendFileName(dir), withEtcd(ctx, config, func(*clientv3.Client, uint64) error { return nil })
}

// commitLog marks every entry of a log as committed, as this member would on being elected.
// A forced new cluster drops those that are not, yet the last leader may have acknowledged them
// without living to tell this member.
func commitLog(dir string, log *zap.Logger) (err error) {
	// A power cut can tear the last record. Any other damage is for ReadAll to name.
	wal.Repair(log, dir)
	starts, err := wal.ValidSnapshotEntries(log, dir)
	if err != nil {
		return err
	}
	if len(starts) == 0 {
		return wal.ErrSnapshotNotFound
	}
	w, err := wal.Open(log, dir, starts[len(starts)-1])
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	_, state, entries, err := w.ReadAll()
	if err != nil || len(entries) == 0 {
		return err
	}
	state.Commit = entries[len(entries)-1].Index
	return w.Save(state, nil)
}
