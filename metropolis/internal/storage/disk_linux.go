package storage

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// SyncState makes durable all that has been written under StateDir by other means than Save.
func SyncState() error {
	dir, err := os.Open(StateDir)
	if err != nil {
		return err
	}
	return errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd()))), dir.Close())
}

// Space returns the size in bytes of the file system that holds path, and how many of them are free.
func Space(path string) (size, free int64, err error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(path, &disk); err != nil {
		return 0, 0, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return int64(disk.Blocks) * disk.Bsize, int64(disk.Bavail) * disk.Bsize, nil
}

// TreeSize adds up the sizes of path and all beneath it. It passes over what it cannot read, and
// returns the first such error beside the size of the rest.
func TreeSize(path string) (size int64, err error) {
	_ = filepath.Walk(path, func(_ string, info fs.FileInfo, unread error) error {
		if unread == nil {
			size += info.Size()
		}
		err = cmp.Or(err, unread)
		return nil
	})
	return size, err
}
