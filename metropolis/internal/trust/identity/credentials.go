package identity

import (
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
)

// Credentials is a key that the cluster's CA has certified.
type Credentials struct {
	Key         *ecdsa.PrivateKey
	Certificate *x509.Certificate
	Authority   *x509.Certificate
	// Pin is set only while a node enrols, and is its own authority. It is the SHA-256 of the
	// certificate of the CA that it means to join, whose callers must send that along.
	Pin []byte
}

// NewCredentials checks that a DER certificate is for key, and from the DER authority.
func NewCredentials(key *ecdsa.PrivateKey, certificate, authority []byte) (*Credentials, error) {
	ca, err := x509.ParseCertificate(authority)
	if err != nil {
		return nil, fmt.Errorf("read the CA's certificate: %w", err)
	}
	leaf, err := x509.ParseCertificate(certificate)
	if err != nil {
		return nil, fmt.Errorf("read the certificate: %w", err)
	}
	if err := leaf.CheckSignatureFrom(ca); err != nil {
		return nil, fmt.Errorf("the certificate is from another CA: %w", err)
	}
	if !key.PublicKey.Equal(leaf.PublicKey) {
		return nil, errors.New("the certificate is for another key")
	}
	return &Credentials{Key: key, Certificate: leaf, Authority: ca}, nil
}

// ID returns the ID of the node that these credentials belong to.
func (c *Credentials) ID() string { return c.Certificate.Subject.CommonName }

// ServerTLS lets anyone connect, since a node that enrols has no certificate from the cluster yet.
// The server must Identify each caller.
func (c *Credentials) ServerTLS() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, Certificates: c.chain(), ClientAuth: tls.RequestClientCert}
}

// ClientTLS accepts only serverName: CuratorName, AnyNodeName or a node's ID.
func (c *Credentials) ClientTLS(serverName string) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, Certificates: c.chain(), RootCAs: pool(c.Authority), ServerName: serverName}
}

// chain includes the CA, of which a ticket holds only the hash.
func (c *Credentials) chain() []tls.Certificate {
	return []tls.Certificate{{Certificate: [][]byte{c.Certificate.Raw, c.Authority.Raw}, PrivateKey: c.Key, Leaf: c.Certificate}}
}

func pool(authority *x509.Certificate) *x509.CertPool {
	roots := x509.NewCertPool()
	roots.AddCert(authority)
	return roots
}

// RequireNode is a tls.Config.VerifyConnection that tells one node's curator from another's.
func RequireNode(id string) func(tls.ConnectionState) error {
	return func(state tls.ConnectionState) error {
		if found := state.PeerCertificates[0].Subject.CommonName; found != id {
			return fmt.Errorf("reached %s instead of %s", found, id)
		}
		return nil
	}
}
