package identity

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
)

// Kind is what the cluster's CA says that a key is. It is a certificate's organizational unit.
type Kind string

// The kinds of caller.
const (
	Anonymous Kind = ""
	Node      Kind = "node"
	Curator   Kind = "curator"
	User      Kind = "user"
)

// Caller is the far end of a TLS connection.
type Caller struct {
	Kind Kind
	// ID is a node's ID, that of a curator's node, or a user's KeyID.
	ID string
	// Name is a user's name.
	Name string
	// PublicKey is the PKIX key that the caller has proved to hold, even if it is Anonymous.
	PublicKey []byte
}

// Pinned returns the certificate in chain that has this SHA-256, or nil.
func Pinned(chain []*x509.Certificate, pin []byte) *x509.Certificate {
	for _, candidate := range chain {
		if hash := sha256.Sum256(candidate.Raw); bytes.Equal(hash[:], pin) {
			return candidate
		}
	}
	return nil
}

// Identify names the holder of a certificate whose key a TLS handshake has proved. Whoever has
// none from authority is Anonymous.
func Identify(chain []*x509.Certificate, authority *x509.Certificate) Caller {
	if len(chain) == 0 {
		return Caller{}
	}
	leaf := chain[0]
	caller := Caller{PublicKey: leaf.RawSubjectPublicKeyInfo}
	_, err := leaf.Verify(x509.VerifyOptions{Roots: pool(authority), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	if err != nil || len(leaf.Subject.OrganizationalUnit) != 1 {
		return caller
	}
	switch kind := Kind(leaf.Subject.OrganizationalUnit[0]); kind {
	case Node, Curator:
		caller.Kind, caller.ID = kind, leaf.Subject.CommonName
	case User:
		caller.Kind, caller.ID, caller.Name = kind, KeyID(caller.PublicKey), leaf.Subject.CommonName
	case Anonymous:
	}
	return caller
}
