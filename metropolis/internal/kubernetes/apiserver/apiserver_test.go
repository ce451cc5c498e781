package apiserver

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net/http"
	"net/http/httptest"
	"testing"

	"metropolis.local/metropolis/internal/trust/identity"
)

func TestWhoMayWriteWhileEtcdMayRevert(t *testing.T) {
	const outside, local = "192.0.2.1:1", "127.0.0.1:1"
	for name, c := range map[string]struct {
		method, from, group string
		held                bool
	}{
		"a pod writes":                  {http.MethodPost, outside, "", true},
		"an admin deletes":              {http.MethodDelete, outside, identity.AdminsGroup, true},
		"an admin reads":                {http.MethodGet, outside, identity.AdminsGroup, false},
		"a kubelet reports":             {http.MethodPatch, outside, identity.WorkerGroupPrefix + "id", false},
		"the controller-manager writes": {http.MethodPut, local, "", false},
	} {
		for _, mayRevert := range []bool{true, false} {
			r, w := httptest.NewRequest(c.method, "/api/v1/pods", nil), httptest.NewRecorder()
			r.RemoteAddr, r.TLS = c.from, &tls.ConnectionState{}
			if c.group != "" {
				r.TLS.PeerCertificates = []*x509.Certificate{{Subject: pkix.Name{Organization: []string{c.group}}}}
			}
			holdWrites(http.NotFoundHandler(), func() bool { return mayRevert }).ServeHTTP(w, r)
			// Kubernetes' clients repeat a request by themselves only if they are told when.
			if held := w.Code == http.StatusServiceUnavailable && w.Header().Get("Retry-After") != ""; held != (c.held && mayRevert) {
				t.Errorf("%s, with mayRevert being %t: got %d, %s", name, mayRevert, w.Code, w.Body)
			}
		}
	}
}
