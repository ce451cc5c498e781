// Package pki holds a cluster's certificate authorities, and decides what goes into a certificate.
//
//	cluster          nodes, curators and users; never expire
//	etcd peer        members of etcd; never expire
//	identity         the apiserver, and its clients
//	aggregation      the apiserver, as a proxy to aggregated APIs
//	kubelet serving  kubelets, which choose their own addresses and so must not share a CA with the apiserver
//
// The authorities and the service-account key live in etcd. Every other key is made by its holder,
// and never leaves it.
package pki

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"time"

	"metropolis.local/metropolis/internal/trust/identity"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// A certificate that never expires is also valid on a machine whose clock is years behind.
// RFC 5280 reserves this end date for the purpose.
var (
	always = time.Unix(0, 0)
	never  = time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC)
)

// Authority is a CA with its key.
type Authority struct {
	Certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

func newAuthority(name string) (*storedv1.Authority, error) {
	key, der, err := newKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "Metropolis " + name + " CA"},
		NotBefore:             always,
		NotAfter:              never,
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		IsCA:                  true,
		BasicConstraintsValid: true,
		MaxPathLenZero:        true,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &storedv1.Authority{Certificate: certificate, Key: der}, err
}

// newKey returns a key, and its PKCS #8 form.
func newKey() (*ecdsa.PrivateKey, []byte, error) {
	key, err := identity.NewKey()
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return key, der, err
}

func openAuthority(stored *storedv1.Authority) (*Authority, error) {
	certificate, err := x509.ParseCertificate(stored.GetCertificate())
	if err != nil {
		return nil, fmt.Errorf("read a CA's certificate: %w", err)
	}
	key, err := identity.ParsePrivateKey(stored.GetKey())
	if err != nil {
		return nil, fmt.Errorf("read the key of %s: %w", certificate.Subject.CommonName, err)
	}
	return &Authority{Certificate: certificate, key: key}, nil
}

// sign returns a DER certificate for a PKIX public key.
func (a *Authority) sign(template *x509.Certificate, publicKey []byte) ([]byte, error) {
	key, err := identity.ParsePublicKey(publicKey)
	if err != nil {
		return nil, err
	}
	template.KeyUsage = x509.KeyUsageDigitalSignature
	template.BasicConstraintsValid = true
	return x509.CreateCertificate(rand.Reader, template, a.Certificate, key, a.key)
}
