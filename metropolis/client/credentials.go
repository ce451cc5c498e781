package client

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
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

// ParseCredentials reads and validates credentials in PEM, such as key.pem, certificate.pem and
// authority.pem in the directory of a metroctl context.
func ParseCredentials(keyPEM, certificatePEM, authorityPEM []byte) (Credentials, error) {
	key, keyErr := parsePEM("the key", keyPEM, x509.ParsePKCS8PrivateKey)
	certificate, certificateErr := parsePEM("the certificate", certificatePEM, x509.ParseCertificate)
	authority, authorityErr := parsePEM("the CA certificate", authorityPEM, x509.ParseCertificate)
	if err := errors.Join(keyErr, certificateErr, authorityErr); err != nil {
		return Credentials{}, err
	}
	ecdsaKey, ok := key.(*ecdsa.PrivateKey)
	if !ok {
		return Credentials{}, errors.New("the key is not an ECDSA key")
	}
	creds := Credentials{Key: ecdsaKey, Certificate: certificate, Authority: authority}
	return creds, creds.Validate()
}

func parsePEM[T any](what string, text []byte, parse func([]byte) (T, error)) (value T, err error) {
	block, _ := pem.Decode(text)
	if block == nil {
		return value, fmt.Errorf("%s is not in PEM", what)
	}
	if value, err = parse(block.Bytes); err != nil {
		return value, fmt.Errorf("%s: %w", what, err)
	}
	return value, nil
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
	return mutualTLS(serverName, c.Authority, tls.Certificate{Certificate: [][]byte{c.Certificate.Raw}, PrivateKey: c.Key, Leaf: c.Certificate}), nil
}

// selfSigned returns a certificate for a key that no CA has certified. It only proves that the caller holds the key.
func selfSigned(key *ecdsa.PrivateKey) (tls.Certificate, error) {
	blank := &x509.Certificate{}
	der, err := x509.CreateCertificate(rand.Reader, blank, blank, key.Public(), key)
	if err != nil {
		return tls.Certificate{}, fmt.Errorf("proving the key: %w", err)
	}
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, nil
}

// mutualTLS shows certificate to a server, once authority has vouched for that server's name.
func mutualTLS(serverName string, authority *x509.Certificate, certificate tls.Certificate) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(authority)
	return &tls.Config{MinVersion: tls.VersionTLS13, ServerName: serverName, RootCAs: roots, Certificates: []tls.Certificate{certificate}}
}
