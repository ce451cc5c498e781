package cli

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/client"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreCurrent()) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// nowhere is an address at which nothing listens.
const nowhere = "127.99.0.1"

// newContext saves a context for a cluster that does not run. What needs one is tested on a real one, in package e2e.
func newContext(t *testing.T, name string, nodes ...string) *contexts.Context {
	key := must(ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader))
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "CA"}, IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(time.Hour)}
	own := must(x509.ParseCertificate(must(x509.CreateCertificate(cryptorand.Reader, template, template, key.Public(), key))))
	c := &contexts.Context{Name: name, Credentials: client.Credentials{Key: key, Certificate: own, Authority: own}}
	c.Endpoints = []string{nowhere}
	for _, node := range nodes {
		c.Nodes = append(c.Nodes, client.Location{ID: idPrefix + node, Name: node, Address: nowhere})
	}
	if err := new(environment).saveContext(c); err != nil {
		t.Fatal(err)
	}
	return c
}

// isolate gives metroctl an empty home and kubeconfig.
func isolate(t *testing.T) {
	t.Setenv(contexts.HomeVariable, t.TempDir())
	t.Setenv("KUBECONFIG", filepath.Join(t.TempDir(), "config"))
}

type result struct {
	t              *testing.T
	line           string
	stdout, stderr string
}

func metroctl(t *testing.T, wantStatus int, args ...string) result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	status := run(ctx, args, strings.NewReader(""), &stdout, &stderr)
	r := result{t, strings.Join(args, " "), stdout.String(), stderr.String()}
	if status != wantStatus || strings.Contains(r.stderr, "rpc error") || strings.Contains(r.stdout+r.stderr, "\x1b") {
		t.Fatalf("metroctl %s: status %d, want %d and plain text\nstdout: %s\nstderr: %s", r.line, status, wantStatus, r.stdout, r.stderr)
	}
	return r
}

func succeeds(t *testing.T, line string, more ...string) result {
	t.Helper()
	return metroctl(t, 0, append(strings.Fields(line), more...)...)
}

func fails(t *testing.T, line string, more ...string) result {
	t.Helper()
	return metroctl(t, 1, append(strings.Fields(line), more...)...)
}

// prints checks all of stdout, but for its spacing.
func (r result) prints(want string) result {
	r.t.Helper()
	if strings.Join(strings.Fields(r.stdout), " ") != strings.Join(strings.Fields(want), " ") {
		r.t.Errorf("metroctl %s printed\n%s\nwant\n%s", r.line, r.stdout, want)
	}
	return r
}

func (r result) says(parts ...string) result {
	r.t.Helper()
	for _, part := range parts {
		if !strings.Contains(r.stderr, part) {
			r.t.Errorf("metroctl %s: stderr lacks %q:\n%s", r.line, part, r.stderr)
		}
	}
	return r
}
