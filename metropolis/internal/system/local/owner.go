package local

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"metropolis.local/metropolis/internal/trust/identity"
)

// Owner is what it takes to claim a cluster. It is kept beside the nodes' disks,
// as secret as they are, so that an interrupted start can be resumed.
type Owner struct {
	Key    *ecdsa.PrivateKey
	Secret []byte
}

type storedOwner struct{ Key, Secret []byte }

// Owner returns the cluster's owner, or fs.ErrNotExist before EnsureOwner.
func (c *Cluster) Owner() (Owner, error) {
	data, err := os.ReadFile(c.ownerPath())
	if err != nil {
		return Owner{}, err
	}
	var stored storedOwner
	var key *ecdsa.PrivateKey
	if err = json.Unmarshal(data, &stored); err == nil {
		key, err = ecdsa.ParseRawPrivateKey(elliptic.P256(), stored.Key)
	}
	if err != nil {
		return Owner{}, fmt.Errorf("%s is damaged: %w", c.ownerPath(), err)
	}
	return Owner{key, stored.Secret}, nil
}

// EnsureOwner returns the cluster's owner, and makes one the first time.
func (c *Cluster) EnsureOwner() (owner Owner, err error) {
	err = c.locked(func() error {
		if owner, err = c.Owner(); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		owner.Secret = []byte(rand.Text())
		if owner.Key, err = identity.NewKey(); err != nil {
			return err
		}
		key, err := owner.Key.Bytes()
		if err != nil {
			return err
		}
		data, err := json.Marshal(storedOwner{key, owner.Secret})
		if err != nil {
			return err
		}
		if err := os.MkdirAll(c.dir(), 0o700); err != nil {
			return err
		}
		return renameio.WriteFile(c.ownerPath(), data, 0o600, renameio.WithTempDir(c.dir()))
	})
	return owner, err
}

// MarkFormed records that the cluster has once been fully up.
func (c *Cluster) MarkFormed() error {
	return c.locked(func() error {
		c.Formed = true
		return c.save()
	})
}

func (c *Cluster) ownerPath() string { return filepath.Join(c.dir(), "owner.json") }
