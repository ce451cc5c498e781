package contexts

import (
	"crypto/ecdsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"

	"metropolis.local/metropolis/internal/trust/identity"
)

// newKey returns a new key, and the text of its file.
func newKey() (*ecdsa.PrivateKey, string, error) {
	key, err := identity.NewKey()
	if err != nil {
		return nil, "", err
	}
	text, err := encodeKey(key)
	return key, text, err
}

func encodeKey(key *ecdsa.PrivateKey) (string, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return "", err
	}
	return string(identity.PrivateKeyPEM(der)), nil
}

func parseKey(what string, text []byte) (*ecdsa.PrivateKey, error) {
	block, _ := pem.Decode(text)
	if block == nil {
		return nil, fmt.Errorf("%s is not in PEM", what)
	}
	key, err := identity.ParsePrivateKey(block.Bytes)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	return key, nil
}
