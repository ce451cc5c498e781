package local

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// snapshot gives a node a root file system of its own for one boot, made of hard
// links where it can be. On the original, a rebuild that removed a mount point
// would unmount it in every running node.
func snapshot(from, to string) error {
	return fs.WalkDir(os.DirFS(from), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		source, target := filepath.Join(from, name), filepath.Join(to, name)
		switch {
		case entry.IsDir():
			return os.Mkdir(target, info.Mode().Perm())
		case entry.Type() == fs.ModeSymlink:
			destination, err := os.Readlink(source)
			if err != nil {
				return err
			}
			return os.Symlink(destination, target)
		case os.Link(source, target) == nil:
			return nil
		}
		return copyFile(source, target, info.Mode().Perm())
	})
}

func copyFile(source, target string, mode fs.FileMode) error {
	in, err := os.Open(source)
	if err != nil {
		return err
	}
	defer func() { _ = in.Close() }() // only read
	out, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	return errors.Join(err, out.Close())
}
