//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
)

const (
	// The manifest lists what was written, which is all that may later be removed.
	manifest = ".manifest"
	// Each file is written here first, and then renamed.
	scratch = ".new"
)

// writeTo makes dir hold the tree. It takes only a directory that is empty or that it filled before.
func (t tree) writeTo(dir string) error {
	// Pods and users other than the builder read the result.
	defer syscall.Umask(syscall.Umask(0o022))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	// Two builds at once take turns.
	top, err := root.Open(".")
	if err != nil {
		return err
	}
	defer top.Close()
	if err := syscall.Flock(int(top.Fd()), syscall.LOCK_EX); err != nil {
		return fmt.Errorf("locking %s: %w", dir, err)
	}

	if err := t.prune(root); err != nil {
		return err
	}
	names := t.names()
	if err := write(root, manifest, entry{0o644, []byte(strings.Join(names, "\n") + "\n")}); err != nil {
		return err
	}
	for _, name := range names {
		if err := write(root, name, t[name]); err != nil {
			return err
		}
	}
	return nil
}

// prune removes what an earlier build wrote and the tree lacks, or holds as another type.
func (t tree) prune(root *os.Root) error {
	listed, err := root.ReadFile(manifest)
	if errors.Is(err, fs.ErrNotExist) {
		held, err := fs.ReadDir(root.FS(), ".")
		if len(held) > 0 {
			return fmt.Errorf("%s holds other files; name an empty directory", root.Name())
		}
		return err
	}
	if err != nil {
		return err
	}
	for _, name := range slices.Backward(append(strings.Fields(string(listed)), scratch)) {
		info, err := root.Lstat(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return err
		}
		if e, ok := t[name]; !ok || e.mode.Type() != info.Mode().Type() {
			if err := root.Remove(name); err != nil {
				return err
			}
		}
	}
	return nil
}

func write(root *os.Root, name string, e entry) error {
	var err error
	switch {
	case holds(root, name, e):
		return nil
	case e.mode.IsDir():
		return root.MkdirAll(name, e.mode.Perm())
	case e.mode.IsRegular():
		err = root.WriteFile(scratch, e.data, e.mode)
	default:
		err = root.Symlink(string(e.data), scratch)
	}
	if err != nil {
		return err
	}
	return root.Rename(scratch, name)
}

// holds reports whether the file or link at name is already e.
func holds(root *os.Root, name string, e entry) bool {
	info, err := root.Lstat(name)
	if err != nil || info.Mode() != e.mode || info.Size() != int64(len(e.data)) {
		return false
	}
	if e.mode.IsRegular() {
		data, err := root.ReadFile(name)
		return err == nil && bytes.Equal(data, e.data)
	}
	target, err := root.Readlink(name)
	return err == nil && target == string(e.data)
}
