package client

import (
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
)

// Credentials identify a user to a cluster, and the cluster to the user.
type Credentials struct {
	Key *ecdsa.PrivateKey
	// Certificate is for Key, and is signed by Authority.
	Certificate *x509.Certificate
	// Authority is the cluster's CA certificate.
	Authority *x509.Certificate
}

// Validate checks that the three parts belong together.
func (c Credentials) Validate() error {
	if c.Key == nil || c.Certificate == nil || c.Authority == nil {
		return errors.New("credentials need a key, a certificate and a CA certificate")
	}
	if !c.Key.PublicKey.Equal(c.Certificate.PublicKey) {
		return errors.New("the certificate is for another key")
	}
	if err := c.Certificate.CheckSignatureFrom(c.Authority); err != nil {
		return fmt.Errorf("the certificate is not from the cluster's CA: %w", err)
	}
	return nil
}

func (c Credentials) tlsConfig(serverName string) (*tls.Config, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AddCert(c.Authority)
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		ServerName:   serverName,
		RootCAs:      roots,
		Certificates: []tls.Certificate{{Certificate: [][]byte{c.Certificate.Raw}, PrivateKey: c.Key, Leaf: c.Certificate}},
	}, nil
}
