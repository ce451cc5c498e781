package snapshots

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"metropolis.local/metropolis/internal/storage"
	pb "metropolis.local/proto/metropolis/v1"
)

// replacedPrefix begins the ID, and so the files, of data that a restore or a recovery has replaced.
// Such a snapshot is no part of the schedule, and goes only when its room is needed.
const replacedPrefix = "replaced-"

func isReplaced(name string) bool { return strings.HasPrefix(name, replacedPrefix) }

// KeepReplaced adds what write writes, if older snapshots can make room for it. It may run beside a Schedule.
func (s Store) KeepReplaced(ctx context.Context, write func(io.Writer) (*pb.Backup, error)) (id string, err error) {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return "", err
	}
	kept, err := s.List()
	if err != nil {
		return "", err
	}
	f, err := os.Create(filepath.Join(s.Dir, replacedPrefix+"partial"))
	if err != nil {
		return "", err
	}
	defer func() { _ = os.Remove(f.Name()) }()
	// Its source goes next, which leaves etcd the room for a copy.
	described, err := write(roomWriter{ctx, &room{store: s, kept: kept, anyShare: true}, f})
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return "", err
	}
	id = replacedPrefix + strconv.FormatUint(described.GetEpoch(), 10)
	return id, s.add(id, f.Name(), described)
}

// EraseScheduled removes all but the snapshots of replaced data. No Schedule may run.
func (s Store) EraseScheduled() error {
	entries, err := os.ReadDir(s.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if !isReplaced(entry.Name()) {
			err = errors.Join(err, storage.Erase(filepath.Join(s.Dir, entry.Name())))
		}
	}
	return err
}
