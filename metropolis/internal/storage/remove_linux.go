package storage

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// RemoveTree removes path and all beneath it. It fails at a mount point, a bind mount of the same
// file system included, and touches nothing behind one. It follows no symbolic link.
func RemoveTree(path string) error {
	path = filepath.Clean(path)
	if name := filepath.Base(path); name == "." || name == ".." || name == "/" {
		return &fs.PathError{Op: "remove", Path: path, Err: fs.ErrInvalid}
	}
	parent, err := os.Open(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(removeIn(parent, filepath.Base(path)), parent.Close())
}

func removeIn(parent *os.File, name string) error {
	at, path := int(parent.Fd()), filepath.Join(parent.Name(), name)
	err := unix.Unlinkat(at, name, 0)
	if errors.Is(err, unix.EISDIR) {
		if err := empty(at, name, path); err != nil {
			return err
		}
		err = unix.Unlinkat(at, name, unix.AT_REMOVEDIR)
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return nil
}

// empty has the kernel refuse to enter a mount, so that none can appear between a check and its use.
func empty(at int, name, path string) error {
	fd, err := unix.Openat2(at, name, &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_XDEV | unix.RESOLVE_NO_SYMLINKS,
	})
	if errors.Is(err, unix.EXDEV) {
		err = errors.New("something is mounted there")
	}
	if err != nil {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	dir := os.NewFile(uintptr(fd), path)
	names, err := dir.Readdirnames(-1)
	errs := []error{err}
	for _, name := range names {
		errs = append(errs, removeIn(dir, name))
	}
	return errors.Join(append(errs, dir.Close())...)
}
