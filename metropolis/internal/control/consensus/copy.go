package consensus

import (
	"errors"
	"io/fs"
	"os"

	"metropolis.local/metropolis/internal/storage"
)

// Copy keeps etcd's data as it is now, unless there is a copy. Without one, etcd must not be running.
// While there is one, the curator and the apiserver take no writes from users.
func Copy() error {
	const partial = storage.EtcdCopyDir + ".partial"
	if _, err := os.Stat(storage.EtcdCopyDir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := errors.Join(storage.RemoveTree(partial), os.Mkdir(partial, 0o700)); err != nil {
		return err
	}
	if err := os.CopyFS(partial, os.DirFS(dataRoot)); err != nil {
		return errors.Join(err, storage.RemoveTree(partial))
	}
	return renameSynced(partial, storage.EtcdCopyDir)
}

// ReturnToCopy puts the copy, if there is one, in the place of etcd's data.
func ReturnToCopy() error {
	if _, err := os.Stat(storage.EtcdCopyDir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := storage.RemoveTree(dataRoot); err != nil {
		return err
	}
	return renameSynced(storage.EtcdCopyDir, dataRoot)
}

// DropCopy removes the copy, if there is one.
func DropCopy() error { return storage.RemoveTree(storage.EtcdCopyDir) }

// renameSynced renames a tree once all of it is on the disk, and returns once the new name is.
func renameSynced(from, to string) error {
	if err := storage.SyncState(); err != nil {
		return err
	}
	return errors.Join(os.Rename(from, to), storage.SyncDir(storage.StateDir))
}
