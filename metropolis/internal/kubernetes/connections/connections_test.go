package connections

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"testing"

	"metropolis.local/metropolis/internal/trust/identity"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestOnlyRefusedStreamsEnd(t *testing.T) {
	for protocol, http2 := range map[string]bool{"HTTP/1.1": false, "HTTP/2.0": true} {
		var tracker Tracker
		secret := make(chan struct{})
		server := httptest.NewUnstartedServer(tracker.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
			<-secret // Like a proxied exec, it does not look at its context.
			_, _ = io.WriteString(w, "secret")
		})))
		server.Listener, server.EnableHTTP2 = tracker.Listener(server.Listener), http2
		server.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
		server.StartTLS()
		socket := filepath.Join(t.TempDir(), "socket")
		control := must(net.Listen("unix", socket))
		go func() { _ = tracker.Serve(control) }()

		watch := func(groups ...string) io.ReadCloser {
			transport := server.Client().Transport.(*http.Transport).Clone()
			if key := must(identity.NewKey()); groups != nil {
				template := &x509.Certificate{Subject: pkix.Name{Organization: groups}}
				der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
				transport.TLSClientConfig.Certificates = []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}
			}
			response, err := (&http.Client{Transport: transport}).Get(server.URL)
			if err != nil || response.Proto != protocol {
				t.Fatalf("got %v, %v, want %s", response, err, protocol)
			}
			t.Cleanup(func() { _ = response.Body.Close() })
			return response.Body
		}
		want := map[io.Reader]string{watch("admins", "ann"): "", watch("ann"): "", watch("admins", "bob"): "secret", watch(): "secret"}
		if err := CloseRefused(t.Context(), socket, func(groups []string) bool { return slices.Contains(groups, "ann") }); err != nil {
			t.Fatal(err)
		}
		close(secret)
		for stream, text := range want {
			if got, err := io.ReadAll(stream); string(got) != text || (err == nil) != (text != "") {
				t.Errorf("over %s, got %q, %v, want %q", protocol, got, err, text)
			}
		}

		server.Close()
		_ = control.Close()
		tracker.mu.Lock()
		if len(tracker.open) != 0 {
			t.Errorf("%d closed connections are still tracked", len(tracker.open))
		}
		tracker.mu.Unlock()
		if err := CloseRefused(t.Context(), socket, nil); err != nil {
			t.Errorf("with no apiserver: %v", err)
		}
	}
}
