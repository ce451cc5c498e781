package bundle

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// Dir is where a node keeps a bundle. It is on the workloads' partition, so that it takes no room from etcd.
const Dir = "/var/lib/metropolis/bundles"

// Store is a directory of bundles, by ID. Each was whole when it was added.
type Store struct{ Dir string }

// Path returns where a bundle is, if the store has it. The ID must be a Manifest's.
func (s Store) Path(id string) string { return filepath.Join(s.Dir, id) }

// Open verifies a bundle again. It removes one that has gone bad, so that it will be fetched anew.
func (s Store) Open(id string) (*Bundle, error) {
	b, err := Open(s.Path(id))
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(s.Path(id)))
	}
	return b, nil
}

// Add stores what r holds, provided that it is the bundle with this ID.
func (s Store) Add(id string, r io.Reader) error {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return err
	}
	f, err := renameio.NewPendingFile(s.Path(id), renameio.WithTempDir(s.Dir))
	if err != nil {
		return err
	}
	defer func() { _ = f.Cleanup() }()
	if _, err := io.Copy(f, io.LimitReader(r, maxBytes+1)); err != nil {
		return err
	}
	b, err := Open(f.Name())
	if err != nil {
		return fmt.Errorf("the bundle did not arrive whole: %w", err)
	}
	defer b.Close()
	if b.ID() != id {
		return errors.New("another bundle arrived than was announced")
	}
	return f.CloseAtomicallyReplace()
}

// KeepOnly removes all but one bundle, and what a crash has left. With no ID, it keeps none.
func (s Store) KeepOnly(id string) error {
	entries, err := os.ReadDir(s.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.Name() != id {
			err = errors.Join(err, os.RemoveAll(s.Path(entry.Name())))
		}
	}
	return err
}
