//go:build unix

package storage

import (
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// WriteDerived replaces a derived file, which only root can read. A reader never sees part of it.
func WriteDerived(path string, data []byte) error { return write(path, data, 0o600) }

// WritePublic is WriteDerived for a file in /etc, which a pod may mount and read as any user.
func WritePublic(path string, data []byte) error { return write(path, data, 0o644) }

func write(path string, data []byte, mode os.FileMode) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, mode, renameio.WithTempDir(dir))
}
