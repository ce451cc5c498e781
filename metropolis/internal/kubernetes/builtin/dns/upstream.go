package dns

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/coredns/coredns/plugin"
	"github.com/coredns/coredns/plugin/cache"
	"github.com/coredns/coredns/plugin/forward"
	"github.com/coredns/coredns/plugin/pkg/proxy"
	"github.com/coredns/coredns/plugin/pkg/transport"
	"github.com/miekg/dns"
	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/ports"
)

// maxForwarded limits the queries that wait for an upstream. It also ends a loop
// that no address gives away, such as a forwarder on this node that asks us.
const maxForwarded = 1000

var (
	errNoUpstream = errors.New("the node has no upstream name server")
	errTooMany    = errors.New("too many queries are waiting for an upstream")
)

// upstream answers from the servers that resolv.conf names at that moment.
type upstream struct {
	resolvConf string
	excluded   []netip.Prefix
	log        *zap.Logger

	mu      sync.Mutex // guards current, and additions to its queries
	current *forwarder
	closing sync.WaitGroup // the forwarders that have been replaced
}

func (u *upstream) Name() string { return "upstream" }

func (u *upstream) ServeDNS(ctx context.Context, w dns.ResponseWriter, query *dns.Msg) (int, error) {
	f := u.acquire()
	defer f.queries.Done()
	if len(f.servers) == 0 {
		return dns.RcodeServerFailure, errNoUpstream
	}
	return f.cache.ServeDNS(ctx, w, query)
}

// acquire returns the forwarder for one query. The file is a few lines on tmpfs,
// so reading it each time costs less than a packet, and cannot miss a change.
func (u *upstream) acquire() *forwarder {
	u.mu.Lock()
	defer u.mu.Unlock()
	if servers := u.servers(); u.current == nil || !slices.Equal(servers, u.current.servers) {
		u.log.Info("forwarding", zap.Stringers("servers", servers))
		if u.current != nil {
			u.closing.Go(u.current.close)
		}
		u.current = newForwarder(servers)
	}
	u.current.queries.Add(1)
	return u.current
}

func (u *upstream) servers() []netip.AddrPort {
	config, err := dns.ClientConfigFromFile(u.resolvConf)
	if err != nil {
		return nil
	}
	var servers []netip.AddrPort
	for _, text := range config.Servers {
		if server, err := netip.ParseAddr(text); err == nil && !server.IsUnspecified() && !within(u.excluded, server) {
			servers = append(servers, netip.AddrPortFrom(server, ports.DNS))
		}
	}
	return servers
}

// close must follow the last query.
func (u *upstream) close() {
	if u.current != nil {
		u.current.close()
	}
	u.closing.Wait()
}

// A forwarder is one list of servers, with the cache of what they have said.
type forwarder struct {
	servers []netip.AddrPort
	cache   *cache.Cache
	forward *forward.Forward

	queries   sync.WaitGroup
	forwarded atomic.Int32 // those of the queries that missed the cache
}

func newForwarder(servers []netip.AddrPort) *forwarder {
	f := &forwarder{servers: servers, cache: cache.New(), forward: forward.New()}
	for _, server := range servers {
		f.forward.SetProxy(proxy.NewProxy("forward", server.String(), transport.DNS))
	}
	f.cache.Next = plugin.HandlerFunc(f.ask)
	return f
}

func (f *forwarder) ask(ctx context.Context, w dns.ResponseWriter, query *dns.Msg) (int, error) {
	defer f.forwarded.Add(-1)
	if f.forwarded.Add(1) > maxForwarded {
		return dns.RcodeRefused, errTooMany
	}
	return f.forward.ServeDNS(ctx, editor{w, capTTL}, query)
}

func (f *forwarder) close() {
	f.queries.Wait()
	for _, p := range f.forward.List() {
		p.Stop()
		// CoreDNS leaves the connections to a finalizer, which must not stop them again.
		runtime.SetFinalizer(p, nil)
		p.GetTransport().Stop()
	}
}
