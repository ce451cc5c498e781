package snapshots

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// maxShare is the divisor of the partition's size that all snapshots together may take.
	maxShare = 4
	// logReserve stays free for etcd's log, which grows by 64 MiB at a time, and for the node's files.
	logReserve = 512 << 20
)

var errNoRoom = errors.New("the state partition has no room for another snapshot")

// room is how the partition stands with the snapshots that are kept.
type room struct {
	store Store
	kept  []*pb.Snapshot // newest first
	// database is etcd's size. As much again stays free, since defragmenting makes a copy.
	database int64
	// writing is the size so far of the snapshot that is being taken.
	writing int64
	// anyShare lifts maxShare.
	anyShare bool
}

func scheduled(all []*pb.Snapshot) []*pb.Snapshot {
	return slices.DeleteFunc(slices.Clone(all), (*pb.Snapshot).GetReplaced)
}

// MakeRoom removes the oldest snapshots until so many bytes are free. If it could not get that far, it removes none.
func (s Store) MakeRoom(ctx context.Context, bytes int64) error {
	kept, err := s.List()
	if err != nil || len(kept) == 0 {
		return err
	}
	_, free, err := storage.Space(s.Dir)
	for _, snapshot := range kept {
		free += snapshot.GetBackup().GetSizeBytes()
	}
	if err != nil || free < bytes {
		return err
	}
	if err := (&room{store: s, kept: kept, anyShare: true}).makeFor(ctx, 0, bytes, 0); !errors.Is(err, errNoRoom) {
		return err
	}
	return nil
}

func (s *Schedule) measure(ctx context.Context) (*room, error) {
	database, err := s.DatabaseBytes(ctx)
	if err != nil {
		return nil, fmt.Errorf("ask etcd for its size: %w", err)
	}
	kept, err := s.Store.List()
	return &room{store: s.Store, kept: kept, database: database}, err
}

// makeFor removes the oldest snapshots, but no more than leave spared, until more bytes could be
// written with reserve still free. It fails with errNoRoom if they could not.
func (r *room) makeFor(ctx context.Context, more, reserve int64, spared int) error {
	for {
		size, free, err := storage.Space(r.store.Dir)
		if err != nil {
			return err
		}
		used := r.writing + more
		for _, snapshot := range r.kept {
			used += snapshot.GetBackup().GetSizeBytes()
		}
		if (r.anyShare || used <= size/maxShare) && free-more >= reserve {
			return nil
		}
		if len(r.kept) <= spared {
			return fmt.Errorf("%w: %d of its %d MiB are free, etcd needs %d, and snapshots may take %d",
				errNoRoom, free>>20, size>>20, reserve>>20, size/maxShare>>20)
		}
		oldest := r.kept[len(r.kept)-1]
		supervisor.Log(ctx).Info("removing a snapshot to make room", zap.String("id", oldest.GetId()))
		if err := r.drop(oldest); err != nil {
			return err
		}
	}
}

func (r *room) drop(snapshot *pb.Snapshot) error {
	r.kept = slices.DeleteFunc(r.kept, func(kept *pb.Snapshot) bool { return kept == snapshot })
	return r.store.remove(snapshot.GetId())
}

// trim removes the snapshots beyond keep, and those whose room etcd has come to need. The last one
// goes only if etcd's log is at stake.
func (r *room) trim(ctx context.Context, keep int) error {
	taken := scheduled(r.kept)
	for _, surplus := range taken[min(keep, len(taken)):] {
		if err := r.drop(surplus); err != nil {
			return err
		}
	}
	err := r.makeFor(ctx, 0, logReserve+r.database, 1)
	if errors.Is(err, errNoRoom) {
		err = r.makeFor(ctx, 0, logReserve, 0)
	}
	if errors.Is(err, errNoRoom) {
		return nil
	}
	return err
}

// roomWriter makes room before each write, since compression hides a snapshot's size until its end.
// The newest snapshot never gives way to one that may yet fail.
type roomWriter struct {
	ctx  context.Context
	room *room
	file *os.File
}

func (w roomWriter) Write(p []byte) (int, error) {
	if err := w.room.makeFor(w.ctx, int64(len(p)), logReserve+w.room.database, 1); err != nil {
		return 0, err
	}
	w.room.writing += int64(len(p))
	return w.file.Write(p)
}
