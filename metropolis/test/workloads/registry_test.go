package workloads

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"metropolis.local/metropolis/test/internal/cluster"
)

const (
	registryUser     = "puller"
	registryPassword = "hunter2 @/:#"
	// proxiedHost is a name of the registry that only the proxy knows.
	proxiedHost = "proxied.test"
)

// newImage returns the demo image with a layer that no node has.
func newImage(t *testing.T, c *cluster.Cluster) v1.Image {
	demo, err := tarball.ImageFromPath(filepath.Join(c.NodeProgram(), "../../share/metropolis/images/demo.tar"), nil)
	cluster.Must(t, err)
	layer, err := random.Layer(1<<20, types.DockerLayer)
	cluster.Must(t, err)
	image, err := mutate.AppendLayers(demo, layer)
	cluster.Must(t, err)
	return image
}

// privateRegistry is a registry with a CA of its own, and a proxy that leads only to it. Both are
// on the cluster's bridge, and want a login.
type privateRegistry struct {
	server, proxy *httptest.Server
	ip            net.IP
	ca            []byte
}

func startRegistry(t *testing.T, c *cluster.Cluster) *privateRegistry {
	r := &privateRegistry{ip: c.BridgeAddress(t)}
	r.server = r.listen(t, "Authorization", "WWW-Authenticate", http.StatusUnauthorized, registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	r.server.TLS = &tls.Config{Certificates: []tls.Certificate{r.certify(t)}}
	r.server.StartTLS()
	r.proxy = r.listen(t, "Proxy-Authorization", "Proxy-Authenticate", http.StatusProxyAuthRequired, http.HandlerFunc(r.tunnel))
	r.proxy.Start()
	return r
}

func (r *privateRegistry) listen(t *testing.T, header, challenge string, refusal int, next http.Handler) *httptest.Server {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: r.ip})
	cluster.Must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Header.Get(header) != "Basic "+encodedLogin() {
			w.Header().Set(challenge, `Basic realm="test"`)
			w.WriteHeader(refusal)
			return
		}
		next.ServeHTTP(w, request)
	})}}
	t.Cleanup(server.Close)
	return server
}

func encodedLogin() string {
	return base64.StdEncoding.EncodeToString([]byte(registryUser + ":" + registryPassword))
}

func (r *privateRegistry) certify(t *testing.T) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	cluster.Must(t, err)
	template := &x509.Certificate{
		IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{r.ip}, DNSNames: []string{proxiedHost},
	}
	template.Subject.CommonName = "registry"
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	cluster.Must(t, err)
	r.ca = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

func (r *privateRegistry) tunnel(w http.ResponseWriter, request *http.Request) {
	if request.Method != http.MethodConnect || request.Host != proxiedHost+":443" {
		w.WriteHeader(http.StatusForbidden)
		return
	}
	far, err := net.Dial("tcp", r.host())
	if err != nil {
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	defer far.Close()
	near, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer near.Close()
	_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
	go func() { _, _ = io.Copy(far, near) }()
	_, _ = io.Copy(near, far)
}

func (r *privateRegistry) host() string { return r.server.Listener.Addr().String() }

func (r *privateRegistry) push(t *testing.T, path string, image v1.Image) {
	tag, err := name.NewTag(r.host() + "/" + path)
	cluster.Must(t, err)
	cluster.Must(t, remote.Write(tag, image, remote.WithTransport(r.server.Client().Transport),
		remote.WithAuth(&authn.Basic{Username: registryUser, Password: registryPassword})))
}

// settings is the part of a cluster file that leads to the registry: as itself, as hub.test's
// second mirror, and through the proxy.
func (r *privateRegistry) settings() string {
	login := fmt.Sprintf("username: %s, password: %q", registryUser, registryPassword)
	return fmt.Sprintf(`
registries:
  - {host: hub.test, mirrors: ["https://%[1]s/v2/empty", "https://%[1]s"]}
  - {host: %[1]q, ca: %[2]q, %[3]s}
  - {host: %[4]s, ca: %[2]q, %[3]s}
proxy: {url: %[5]q, except: [%[6]s], %[3]s}
`, r.host(), r.ca, login, proxiedHost, r.proxy.URL, r.ip)
}
