package contexts

import (
	"crypto/ecdsa"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// InvitedKey returns the key with which to accept an invitation into the context of this name, and
// fails with ErrExists if that is another's. An invitation works for one key, so a new key is on
// disk before it is returned, and is returned again until ForgetInvitedKey.
func (s Store) InvitedKey(name, invitation string) (*ecdsa.PrivateKey, error) {
	switch c, err := s.Load(name); {
	case err == nil && c.Invitation == invitation:
		return c.Credentials.Key, nil
	case err == nil, errors.Is(err, ErrPending):
		return nil, fmt.Errorf("context %s: %w", name, ErrExists)
	case !errors.Is(err, ErrNotFound):
		return nil, err
	}
	path := s.invitedKeyFile(invitation)
	if text, err := os.ReadFile(path); err == nil {
		return parseKey(path, text)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	key, text, err := newKey()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return key, replaceFile(path, []byte(text))
}

// ForgetInvitedKey is for once the key is in a saved context, or has been refused.
func (s Store) ForgetInvitedKey(invitation string) error {
	if err := os.Remove(s.invitedKeyFile(invitation)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (s Store) invitedKeyFile(invitation string) string {
	return filepath.Join(s.Dir, "invitations", invitation+".pem")
}
