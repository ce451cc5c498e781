package contexts

import (
	"bytes"
	"os"
	"path/filepath"

	"metropolis.local/metropolis/client"
)

// CredentialsDir is where another program finds a user's credentials, under the names that a
// context gives them. Only the caller can read its files.
type CredentialsDir string

// HoldsOtherKey reports whether WriteCredentials would replace a key.
func (dir CredentialsDir) HoldsOtherKey(creds client.Credentials) bool {
	old, readErr := os.ReadFile(filepath.Join(string(dir), keyFile))
	e, err := (&Context{Credentials: creds}).encode()
	return readErr == nil && err == nil && string(old) != e.Key
}

// WriteCredentials writes the key, the certificate and the CA's certificate.
func (dir CredentialsDir) WriteCredentials(creds client.Credentials) error {
	e, err := (&Context{Credentials: creds}).encode()
	if err != nil {
		return err
	}
	for file, text := range e.files() {
		if _, err := dir.Write(file, []byte(*text)); err != nil {
			return err
		}
	}
	return nil
}

// Write replaces a file atomically, unless it already holds the same data.
func (dir CredentialsDir) Write(file string, data []byte) (changed bool, err error) {
	path := filepath.Join(string(dir), file)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return false, nil
	}
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return false, err
	}
	return true, replaceFile(path, data)
}
