//go:build unix

package storage

import (
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// WriteDerived replaces a derived file, which only root can read. A reader never sees part of it.
func WriteDerived(path string, data []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(dir))
}
