package worker

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	certutil "k8s.io/client-go/util/cert"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	"metropolis.local/pkg/tinylb"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	localhost = "127.0.0.1"

	// A probe's dial and handshake go on after it has timed out, for the next to use.
	connectTimeout = 5 * time.Second
)

// freeBind listens on the gateway address even while no link holds it.
func freeBind() *net.ListenConfig {
	return &net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		var set error
		err := conn.Control(func(fd uintptr) { set = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) })
		return errors.Join(err, set)
	}}
}

func hostPort(host string, port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }

// apiURL is the only address of the API that the worker's components know.
func apiURL() string { return "https://" + hostPort(localhost, ports.APIProxy) }

// apiProxy balances the connections of this node and its pods over the apiservers.
type apiProxy struct {
	backends *event.Value[*pb.Backends]
	gateway  netip.Addr
	identity credentials.Files // for probes

	answered event.Value[struct{}] // set once an apiserver has been found ready
}

func (p *apiProxy) run(ctx context.Context) error {
	authority, err := certutil.NewPool(p.identity.IdentityCA)
	if err != nil {
		return fmt.Errorf("loading the apiservers' CA: %w", err)
	}
	probeTLS := &tls.Config{RootCAs: authority, ServerName: "kubernetes", GetClientCertificate: p.certificate}

	var listeners []net.Listener
	for _, host := range []string{localhost, p.gateway.String()} {
		l, err := freeBind().Listen(ctx, "tcp", hostPort(host, ports.APIProxy))
		if err != nil {
			return err
		}
		defer func() { _ = l.Close() }()
		listeners = append(listeners, l)
	}

	var list event.Value[[]tinylb.Backend]
	supervisor.Start(ctx, "updater", func(ctx context.Context) error {
		supervisor.Healthy(ctx)
		for backends := range p.backends.Watch(ctx) {
			list.Set(apiservers(backends))
		}
		return ctx.Err()
	})
	balancer := tinylb.Balancer{
		Backends: &list,
		NewProbe: func(b tinylb.Backend) tinylb.Probe { return p.newProbe(b, probeTLS) },
	}
	return balancer.Serve(ctx, listeners...)
}

// awaitAPI returns once an apiserver has been found ready. Being listed is not
// enough, since the list may be the one saved before a reboot.
func (p *apiProxy) awaitAPI(ctx context.Context) error {
	_, err := p.answered.Await(ctx, nil)
	return err
}

func apiservers(backends *pb.Backends) []tinylb.Backend {
	var list []tinylb.Backend
	for _, member := range backends.GetMembers() {
		if member.GetApiserver() {
			list = append(list, tinylb.Backend{Name: member.GetName(), Address: hostPort(member.GetAddress(), ports.APIServer)})
		}
	}
	return list
}

// certificate reads the pair anew for each handshake, to follow its renewals.
func (p *apiProxy) certificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(p.identity.Pair, p.identity.Pair)
	return &pair, err
}

// newProbe checks an apiserver's readiness over one connection that it keeps.
func (p *apiProxy) newProbe(b tinylb.Backend, config *tls.Config) tinylb.Probe {
	transport := &http.Transport{
		DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
		TLSClientConfig:     config.Clone(),
		TLSHandshakeTimeout: connectTimeout,
		// Under HTTP/1 a probe that times out costs its connection, so an apiserver
		// that is merely busy would get a handshake to do with each one.
		ForceAttemptHTTP2: true,
		HTTP2:             &http.HTTP2Config{SendPingTimeout: connectTimeout / 2, PingTimeout: connectTimeout},
	}
	url := "https://" + b.Address + "/readyz"
	var used []byte
	check := func(ctx context.Context) error {
		// A connection keeps the certificate that it was made with, and would outlive it.
		if pair, _ := os.ReadFile(p.identity.Pair); !bytes.Equal(pair, used) { // An error shows in the handshake.
			transport.CloseIdleConnections()
			used = pair
		}
		err := get(ctx, transport, url)
		if err == nil {
			p.answered.Set(struct{}{})
		}
		return err
	}
	return tinylb.Probe{Check: check, Close: transport.CloseIdleConnections}
}

// statusError is an HTTP status other than 200.
type statusError int

func (e statusError) Error() string {
	return fmt.Sprintf("it answers %d %s", int(e), http.StatusText(int(e)))
}

// get returns nil if url answers 200.
func get(ctx context.Context, transport *http.Transport, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	// The connection is reused only if the body is read to its end.
	if _, err := io.Copy(io.Discard, response.Body); err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return statusError(response.StatusCode)
	}
	return nil
}

// healthz probes a component's health port on localhost.
func healthz(port int) func(context.Context) error {
	transport := &http.Transport{DisableKeepAlives: true}
	return func(ctx context.Context) error {
		return get(ctx, transport, "http://"+hostPort(localhost, port)+"/healthz")
	}
}
