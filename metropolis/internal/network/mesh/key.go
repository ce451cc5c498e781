package mesh

import (
	"crypto/ecdh"
	"crypto/ecdsa"
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// PublicKey returns the WireGuard public key of the node that holds nodeKey.
func PublicKey(nodeKey *ecdsa.PrivateKey) ([]byte, error) {
	private, err := privateKey(nodeKey)
	if err != nil {
		return nil, err
	}
	public := private.PublicKey()
	return public[:], nil
}

// PrivateKey returns the other half, from which two nodes can derive a key for another protocol.
func PrivateKey(nodeKey *ecdsa.PrivateKey) (*ecdh.PrivateKey, error) {
	private, err := privateKey(nodeKey)
	if err != nil {
		return nil, err
	}
	return ecdh.X25519().NewPrivateKey(private[:])
}

// privateKey is derived so that a node has one secret to keep. The curator
// stores the public half, so the derivation can never change.
func privateKey(nodeKey *ecdsa.PrivateKey) (wgtypes.Key, error) {
	secret, err := nodeKey.Bytes()
	if err != nil {
		return wgtypes.Key{}, fmt.Errorf("reading the node key: %w", err)
	}
	derived, err := hkdf.Key(sha256.New, secret, nil, "metropolis podnet wireguard v1", wgtypes.KeyLen)
	if err != nil {
		return wgtypes.Key{}, fmt.Errorf("deriving the WireGuard key: %w", err)
	}
	return wgtypes.NewKey(derived)
}
