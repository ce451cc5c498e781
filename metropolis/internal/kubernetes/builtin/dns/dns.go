// Package dns is the name server of one worker's pods, made of CoreDNS's plugins.
//
//	query ─ this node's? ─ kubernetes ─ dns.hosts ─ cache ─ forward ─┬─ dns.forward's servers
//	                                                                 └─ resolv.conf's
//
// It answers as CoreDNS does with the Corefile that kubeadm writes.
//
// Cluster names are answered from informers, which keep what they last saw while
// the API is away, and after a restart from a file until those are full. Other names go to the node's
// own name servers and to no others: without one they fail at once. Neither half waits for the other.
package dns

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/coredns/coredns/plugin"
	"github.com/coredns/coredns/plugin/metrics/vars"
	"github.com/coredns/coredns/plugin/pkg/dnstest"
	"github.com/coredns/coredns/plugin/pkg/edns"
	"github.com/coredns/coredns/plugin/pkg/rcode"
	"github.com/coredns/coredns/request"
	"github.com/miekg/dns"
	"go.uber.org/zap"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	maxTCPClients = 1024
	// ttl is in seconds, and the longest that any answer or denial is kept.
	ttl = 30
)

// Server is the configuration of a name server.
type Server struct {
	// Domain is the cluster's, such as "cluster.local".
	Domain string
	// Clients are the addresses that get answers. All others are refused.
	Clients []netip.Prefix
	// API is set once the API can be reached. Until then, cluster names are answered from SavedFile, or fail.
	API       *event.Value[builtin.API]
	SavedFile string

	// ResolvConf is the path of the file that names the upstream servers. It
	// may change or be absent at any time.
	ResolvConf string
	// Cluster holds the addresses that are never used as an upstream, since a
	// server there asks this one.
	Cluster  []netip.Prefix
	Settings *pb.ClusterSettings_DNS

	// failures keeps a dead upstream from filling the log.
	failures rate.Sometimes
}

// Serve answers on both sockets until ctx ends or one fails, and closes them.
// It is the body of a supervisor service.
func (s *Server) Serve(ctx context.Context, udp net.PacketConn, tcp net.Listener) error {
	s.failures.Interval = 10 * time.Second
	outside := &upstream{resolvConf: s.ResolvConf, excluded: s.Cluster, log: supervisor.Log(ctx)}
	defer outside.close()
	configured, err := newOverrides(s.Settings, outside)
	if err != nil {
		return err
	}
	defer configured.close()
	inside := &records{zone: dns.CanonicalName(s.Domain), next: configured, file: s.SavedFile}
	if err := inside.restore(supervisor.Log(ctx)); err != nil {
		supervisor.Log(ctx).Warn("the saved records are of no use", zap.Error(err))
	}
	supervisor.Start(ctx, "records", func(ctx context.Context) error { return inside.follow(ctx, s.API) })

	group, ctx := errgroup.WithContext(ctx)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { s.answer(ctx, inside, w, query) })
	for _, server := range []*dns.Server{
		{Handler: handler, PacketConn: udp, UDPSize: dns.DefaultMsgSize},
		{Handler: handler, Listener: netutil.LimitListener(tcp, maxTCPClients)},
	} {
		group.Go(func() error { return serve(ctx, server) })
	}
	supervisor.Healthy(ctx)
	return group.Wait()
}

// serve runs server until ctx ends and the queries in progress are answered.
func serve(ctx context.Context, server *dns.Server) error {
	// A server cannot be shut down before it has started.
	server.NotifyStartedFunc = func() {
		context.AfterFunc(ctx, func() { _ = server.Shutdown() })
	}
	if err := server.ActivateAndServe(); err != nil {
		return fmt.Errorf("serving DNS: %w", err)
	}
	return ctx.Err()
}

// answer replies to one query. Replies that cannot be sent are the client's loss.
func (s *Server) answer(ctx context.Context, chain plugin.Handler, w dns.ResponseWriter, query *dns.Msg) {
	sent := dnstest.NewRecorder(request.NewScrubWriter(query, w))
	w = editor{sent, shuffle}
	fail := func(code int) { _ = w.WriteMsg(new(dns.Msg).SetRcode(query, code)) }
	defer func() {
		// This is the node's own process, and any pod can send it anything.
		if value := recover(); value != nil {
			supervisor.Log(ctx).Error("a query caused a panic", zap.Any("panic", value), zap.Stack("stack"))
			fail(dns.RcodeServerFailure)
		}
	}()

	switch {
	case len(query.Question) != 1:
		fail(dns.RcodeFormatError)
	case !s.serves(w.RemoteAddr()) || query.Question[0].Qclass != dns.ClassINET:
		fail(dns.RcodeRefused)
	case query.Opcode != dns.OpcodeQuery:
		fail(dns.RcodeNotImplemented)
	default:
		if reply, err := edns.Version(query); err != nil {
			_ = w.WriteMsg(reply)
			return
		}
		code, err := chain.ServeDNS(ctx, w, query)
		if err != nil {
			s.failures.Do(func() {
				supervisor.Log(ctx).Info("a query failed", zap.String("name", query.Question[0].Name), zap.Error(err))
			})
		}
		if !plugin.ClientWrite(code) {
			fail(code)
		}
		vars.Report("dns://:53", request.Request{W: w, Req: query}, ".", "", rcode.ToString(sent.Rcode), "", sent.Len, sent.Start)
	}
}

func (s *Server) serves(client net.Addr) bool {
	address, err := netip.ParseAddrPort(client.String())
	return err == nil && within(s.Clients, address.Addr())
}

func within(ranges []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return r.Contains(address.Unmap()) })
}
