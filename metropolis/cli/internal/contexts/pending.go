package contexts

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// secretFile exists for as long as a context is pending.
const secretFile = "bootstrap-secret"

// ErrPending means that a context has yet to meet its cluster.
var ErrPending = errors.New("its cluster has not been contacted yet: run `metroctl --endpoints ADDRESS node list`, with the address on the first node's console")

// Pending is a context whose cluster has been written to a disk, but has no known CA yet.
type Pending struct {
	Key *ecdsa.PrivateKey
	// Secret is what the cluster proves its CA with.
	Secret []byte
}

// Pending reads a pending context. It fails with ErrExists if the context has met its cluster.
func (s Store) Pending(name string) (*Pending, error) {
	if err := s.check(name); err != nil {
		return nil, err
	}
	secret, err := os.ReadFile(s.Path(name, secretFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("context %s: %w", name, ErrExists)
	} else if err != nil {
		return nil, err
	}
	key, err := s.key(name)
	if err != nil {
		return nil, err
	}
	return &Pending{Key: key, Secret: secret}, nil
}

func (s Store) key(name string) (*ecdsa.PrivateKey, error) {
	text, err := os.ReadFile(s.Path(name, keyFile))
	if err != nil {
		return nil, err
	}
	key, err := parseKey("the key", text)
	if err != nil {
		return nil, fmt.Errorf("the context in %s is damaged: %w", s.Path(name, ""), err)
	}
	return key, nil
}

// EnsurePending is Pending, but makes the context, with a new key and secret, if there is none.
func (s Store) EnsurePending(name string) (*Pending, error) {
	if p, err := s.Pending(name); !errors.Is(err, ErrNotFound) {
		return p, err
	}
	key, text, err := newKey()
	if err != nil {
		return nil, err
	}
	secret := rand.Text()
	return &Pending{Key: key, Secret: []byte(secret)}, s.create(name, map[string]*string{keyFile: &text, secretFile: &secret}, Memory{})
}

// Pin completes a pending context. Copies of one disk give several clusters that know its secret,
// so the first CA to be pinned stays, and any other fails with ErrExists.
func (s Store) Pin(c *Context) error {
	e, err := c.encode()
	if err != nil {
		return err
	}
	staging, authority := s.Path(c.Name, ".new-"+rand.Text()), s.Path(c.Name, authorityFile)
	if err := replaceFile(staging, []byte(e.Authority)); err != nil {
		return err
	}
	defer func() { _ = os.Remove(staging) }()
	// Unlike a rename, a link replaces nothing.
	if err := os.Link(staging, authority); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if pinned, err := os.ReadFile(authority); err != nil {
		return err
	} else if !bytes.Equal(pinned, []byte(e.Authority)) {
		return fmt.Errorf("context %s: %w", c.Name, ErrExists)
	}
	if err := errors.Join(s.Write(c.Name, certificateFile, []byte(e.Certificate)), s.Remember(c.Name, c.Memory)); err != nil {
		return err
	}
	return s.remove(c.Name, secretFile, recoveryFile)
}
