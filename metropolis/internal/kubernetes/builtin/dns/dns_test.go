package dns

import (
	"cmp"
	"context"
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/sandbox"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	gateway  = "127.0.1.1"
	pod      = "127.0.1.2"
	stranger = "127.0.2.2"
	router   = "127.0.9.1"
)

// TestMain runs the tests in a network namespace, where port 53 is theirs.
func TestMain(m *testing.M) {
	sandbox.Enter(sandbox.Network)
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err != nil {
		panic(err)
	}
	// CoreDNS's probe of a dead name server learns that it was stopped only after its next sleep.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/coredns/coredns/plugin/pkg/up.(*Probe).Do.func1"))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newAPI serves a few objects, on watches that then stay silent.
func newAPI(t *testing.T) *httptest.Server {
	meta := func(name string) metav1.ObjectMeta {
		return metav1.ObjectMeta{Name: name, Namespace: "shop", Labels: map[string]string{discoveryv1.LabelServiceName: name}}
	}
	service := metav1.TypeMeta{APIVersion: "v1", Kind: "Service"}
	slice := metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"}
	namespace := metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"}
	kinds := map[string]metav1.TypeMeta{"services": service, "endpointslices": slice, "namespaces": namespace}
	objects := map[string][]any{
		"namespaces": {corev1.Namespace{TypeMeta: namespace, ObjectMeta: metav1.ObjectMeta{Name: "shop"}}},
		"services": {
			corev1.Service{TypeMeta: service, ObjectMeta: meta("web"), Spec: corev1.ServiceSpec{
				ClusterIP: "10.224.0.7", Ports: []corev1.ServicePort{{Name: "http", Protocol: "TCP", Port: 80}},
			}},
			corev1.Service{TypeMeta: service, ObjectMeta: meta("db"), Spec: corev1.ServiceSpec{ClusterIP: "None"}},
			corev1.Service{TypeMeta: service, ObjectMeta: meta("pay"), Spec: corev1.ServiceSpec{
				Type: corev1.ServiceTypeExternalName, ExternalName: "bank.example",
			}},
		},
		"endpointslices": {discoveryv1.EndpointSlice{
			TypeMeta: slice, ObjectMeta: meta("db"), AddressType: discoveryv1.AddressTypeIPv4,
			Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"10.192.3.4"}, Hostname: new("db-0")}},
		}},
	}
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		resource := path.Base(r.URL.Path)
		kind, allowed := kinds[resource]
		if !allowed {
			t.Errorf("the worker agent may not read %s", r.URL.Path)
		}
		w.Header().Set("Content-Type", "application/json")
		events := json.NewEncoder(w)
		for _, object := range objects[resource] {
			_ = events.Encode(map[string]any{"type": "ADDED", "object": object})
		}
		end := metav1.ObjectMeta{ResourceVersion: "1", Annotations: map[string]string{metav1.InitialEventsAnnotationKey: "true"}}
		_ = events.Encode(map[string]any{"type": "BOOKMARK", "object": metav1.PartialObjectMetadata{TypeMeta: kind, ObjectMeta: end}})
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
	t.Cleanup(func() { cut(api) })
	return api
}

func cut(api *httptest.Server) { _ = api.Config.Close() }

// A fixture is a running Server.
type fixture struct {
	*testing.T
	server Server
	stop   func()
}

func start(t *testing.T) *fixture { return startFrom(t, filepath.Join(t.TempDir(), "saved")) }

func startFrom(t *testing.T, saved string, settings ...*pb.ClusterSettings_DNS) *fixture {
	f := &fixture{T: t, server: Server{
		SavedFile:  saved,
		Settings:   cmp.Or(settings...),
		Domain:     "cluster.test",
		Clients:    []netip.Prefix{netip.MustParsePrefix("127.0.1.0/24")},
		API:        new(event.Value[builtin.API]),
		ResolvConf: filepath.Join(t.TempDir(), "resolv.conf"),
		Cluster:    []netip.Prefix{netip.MustParsePrefix("127.0.1.0/24"), netip.MustParsePrefix("127.0.2.0/24")},
	}}
	udp, err := net.ListenPacket("udp", gateway+":53")
	must(t, err)
	tcp, err := net.Listen("tcp", gateway+":53")
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	began := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		err := supervisor.New(logtree.New()).Run(ctx, func(ctx context.Context) error {
			close(began)
			return f.server.Serve(ctx, udp, tcp)
		})
		if err != nil {
			t.Error(err)
		}
	})
	<-began
	f.stop = func() { cancel(); running.Wait() }
	t.Cleanup(f.stop)
	return f
}

// connect gives the server its API. It denies a name only once it has read all.
func (f *fixture) connect(api *httptest.Server) {
	f.server.API.Set(builtin.API{Config: &rest.Config{Host: api.URL}})
	deadline := time.Now().Add(time.Minute)
	for ticks := time.Tick(10 * time.Millisecond); f.ask("udp", pod, "none.shop.svc.cluster.test.", dns.TypeA) != "NXDOMAIN"; {
		if (<-ticks).After(deadline) {
			f.Fatal("the informers never synced")
		}
	}
}

func (f *fixture) resolvConf(text string) {
	must(f.T, os.WriteFile(f.server.ResolvConf, []byte(text), 0o600))
}

// ask returns the data of the answers, or the error code.
func (f *fixture) ask(network, from, name string, qtype uint16) string {
	f.Helper()
	dialer := &net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(from)}}
	if network == "tcp" {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(from)}
	}
	client := dns.Client{Net: network, Dialer: dialer, Timeout: time.Minute}
	reply, _, err := client.Exchange(new(dns.Msg).SetQuestion(name, qtype), gateway+":53")
	must(f.T, err)
	if reply.Rcode != dns.RcodeSuccess {
		return dns.RcodeToString[reply.Rcode]
	}
	var data []string
	for _, record := range reply.Answer {
		data = append(data, strings.TrimPrefix(record.String(), record.Header().String()))
	}
	return strings.Join(data, ", ")
}

func (f *fixture) expect(name string, qtype uint16, want string) {
	f.Helper()
	for _, network := range []string{"udp", "tcp"} {
		if got := f.ask(network, pod, name, qtype); got != want {
			f.Errorf("%s %s over %s = %q, want %q", dns.TypeToString[qtype], name, network, got, want)
		}
	}
}

// runUpstream serves handler on address, and counts the queries.
func runUpstream(t *testing.T, address string, handler dns.HandlerFunc) *atomic.Int32 {
	var queries atomic.Int32
	counted := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		queries.Add(1)
		handler(w, query)
	})
	udp, err := net.ListenPacket("udp", address+":53")
	must(t, err)
	tcp, err := net.Listen("tcp", address+":53")
	must(t, err)
	var running sync.WaitGroup
	running.Go(func() { _ = serve(t.Context(), &dns.Server{Handler: counted, PacketConn: udp}) })
	running.Go(func() { _ = serve(t.Context(), &dns.Server{Handler: counted, Listener: tcp}) })
	t.Cleanup(running.Wait)
	return &queries
}

// always gives one address for every name of type A, and denies the rest.
func always(address string) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
		if q := query.Question[0]; q.Qtype == dns.TypeA {
			header := dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 600}
			reply.Rcode, reply.Answer = dns.RcodeSuccess, []dns.RR{&dns.A{Hdr: header, A: net.ParseIP(address)}}
		}
		_ = w.WriteMsg(reply)
	}
}

func TestRecordsOutlastTheAPI(t *testing.T) {
	runUpstream(t, router, always("192.0.2.1"))
	api, f := newAPI(t), start(t)
	f.resolvConf("nameserver " + router)
	f.connect(api)
	check := func() {
		f.expect("web.shop.svc.cluster.test.", dns.TypeA, "10.224.0.7")
		f.expect("WEB.Shop.svc.Cluster.test.", dns.TypeA, "10.224.0.7")
		f.expect("web.shop.svc.cluster.test.", dns.TypeAAAA, "")
		f.expect("_http._tcp.web.shop.svc.cluster.test.", dns.TypeSRV, "0 100 80 web.shop.svc.cluster.test.")
		f.expect("7.0.224.10.in-addr.arpa.", dns.TypePTR, "web.shop.svc.cluster.test.")
		f.expect("db.shop.svc.cluster.test.", dns.TypeA, "10.192.3.4")
		f.expect("db-0.db.shop.svc.cluster.test.", dns.TypeA, "10.192.3.4")
		f.expect("4.3.192.10.in-addr.arpa.", dns.TypePTR, "db-0.db.shop.svc.cluster.test.")
		f.expect("10-192-3-9.shop.pod.cluster.test.", dns.TypeA, "10.192.3.9")
		f.expect("pay.shop.svc.cluster.test.", dns.TypeA, "bank.example., 192.0.2.1")
		f.expect("web.other.svc.cluster.test.", dns.TypeA, "NXDOMAIN")
		f.expect("www.example.", dns.TypeA, "192.0.2.1")
	}
	check()
	cut(api)
	check()

	f.stop()
	f = startFrom(t, f.server.SavedFile)
	f.resolvConf("nameserver " + router)
	check()

	f.stop()
	must(t, os.WriteFile(f.server.SavedFile, []byte("damage"), 0o600))
	f = startFrom(t, f.server.SavedFile)
	f.expect("web.shop.svc.cluster.test.", dns.TypeA, "SERVFAIL")
}

func TestBeforeTheAPIOnlyClusterNamesFail(t *testing.T) {
	runUpstream(t, router, always("192.0.2.1"))
	f := start(t)
	f.resolvConf("nameserver " + router)
	f.expect("web.shop.svc.Cluster.test.", dns.TypeA, "SERVFAIL")
	f.expect("www.example.", dns.TypeA, "192.0.2.1")
}

func TestUpstreamIsCachedAndFollowsTheFile(t *testing.T) {
	queries := runUpstream(t, router, always("192.0.2.1"))
	runUpstream(t, "127.0.0.1", always("192.0.2.2"))
	f := start(t)
	f.resolvConf("nameserver " + router)
	f.expect("www.example.", dns.TypeA, "192.0.2.1")
	if n := queries.Load(); n != 1 {
		t.Errorf("two queries reached the upstream %d times, want once", n)
	}
	f.resolvConf("nameserver 127.0.9.9\nnameserver 127.0.0.1\n") // nothing listens at the first
	f.expect("www.example.", dns.TypeA, "192.0.2.2")
}

func TestUnusableUpstreams(t *testing.T) {
	unwanted := []*atomic.Int32{runUpstream(t, "127.0.0.1", always("192.0.2.1")), runUpstream(t, stranger, always("192.0.2.1"))}
	api, f := newAPI(t), start(t)
	f.connect(api)
	f.expect("www.example.", dns.TypeA, "SERVFAIL") // there is no file yet
	for _, server := range []string{"", "nonsense", "0.0.0.0", gateway, stranger, "::ffff:" + stranger, "127.0.9.9"} {
		f.resolvConf("nameserver " + server)
		f.expect("www.example.", dns.TypeA, "SERVFAIL")
		f.expect("web.shop.svc.cluster.test.", dns.TypeA, "10.224.0.7")
		f.expect("pay.shop.svc.cluster.test.", dns.TypeA, "bank.example.")
	}
	for _, queries := range unwanted {
		if queries.Load() != 0 {
			t.Error("a query went to a default server, or to one in the cluster")
		}
	}
}

func TestALoopThroughAnotherServerEnds(t *testing.T) {
	client := dns.Client{Dialer: &net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(pod)}}}
	runUpstream(t, router, func(w dns.ResponseWriter, query *dns.Msg) {
		if reply, _, err := client.Exchange(query, gateway+":53"); err == nil {
			_ = w.WriteMsg(reply)
		}
	})
	f := start(t)
	f.resolvConf("nameserver " + router)
	// On a slow machine the first hop times out before the last is refused.
	if got := f.ask("udp", pod, "www.example.", dns.TypeA); got != "REFUSED" && got != "SERVFAIL" {
		t.Errorf("got %q, want a failure", got)
	}
}

func TestStrangersAreRefused(t *testing.T) {
	api, f := newAPI(t), start(t)
	f.connect(api)
	for _, network := range []string{"udp", "tcp"} {
		if got := f.ask(network, stranger, "web.shop.svc.cluster.test.", dns.TypeA); got != "REFUSED" {
			t.Errorf("over %s a stranger got %q", network, got)
		}
	}
}

func TestStartsAgain(t *testing.T) {
	runUpstream(t, router, always("192.0.2.1"))
	api := newAPI(t)
	for range 3 {
		start(t).stop() // while it is still starting
		f := start(t)
		f.resolvConf("nameserver " + router)
		f.connect(api)
		f.expect("pay.shop.svc.cluster.test.", dns.TypeA, "bank.example., 192.0.2.1")
		f.stop()
	}
}

func TestNothingIsKeptForMoreThanThirtySeconds(t *testing.T) {
	runUpstream(t, router, func(w dns.ResponseWriter, query *dns.Msg) {
		if query.Question[0].Qtype == dns.TypeA {
			always("192.0.2.1")(w, query)
			return
		}
		denial := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
		denial.Ns = []dns.RR{&dns.SOA{Hdr: dns.RR_Header{Name: "example.", Rrtype: dns.TypeSOA, Class: dns.ClassINET, Ttl: 1800}, Ns: ".", Mbox: ".", Minttl: 1800}}
		_ = w.WriteMsg(denial)
	})
	f := start(t)
	f.resolvConf("nameserver " + router)
	f.connect(newAPI(t))
	for name, qtype := range map[string]uint16{"a.example.": dns.TypeA, "absent.example.": dns.TypeTXT, "web.shop.svc.cluster.test.": dns.TypeA} {
		reply, _, err := (&dns.Client{Dialer: &net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(pod)}}}).Exchange(new(dns.Msg).SetQuestion(name, qtype), gateway+":53")
		must(t, err)
		if records := append(reply.Answer, reply.Ns...); len(records) != 1 || records[0].Header().Ttl > ttl || records[0].Header().Ttl < ttl-1 {
			t.Errorf("%s is answered with %v", name, records)
		}
	}
}

func TestHostsAndForwardedDomains(t *testing.T) {
	runUpstream(t, router, always("192.0.2.1"))
	runUpstream(t, "127.0.9.2", always("192.0.2.2"))
	runUpstream(t, stranger, always("192.0.2.3")) // in the cluster's ranges, as a Service would be
	f := startFrom(t, filepath.Join(t.TempDir(), "saved"), &pb.ClusterSettings_DNS{
		Forward: []*pb.ClusterSettings_DNS_Forward{{Domain: "corp.example", Servers: []string{"127.0.9.2"}}, {Domain: "lab.corp.example", Servers: []string{stranger + ":53"}}},
		Hosts: []*pb.ClusterSettings_DNS_Host{
			{Name: "git.corp.example", Addresses: []string{"192.0.2.20"}}, {Name: "two.example", Addresses: []string{"192.0.2.21", "192.0.2.22"}},
		},
	})
	f.resolvConf("nameserver " + router)
	for name, want := range map[string]string{
		"notcorp.example.": "192.0.2.1", "corp.example.": "192.0.2.2", "a.CORP.example.": "192.0.2.2", "a.lab.corp.example.": "192.0.2.3", "Git.corp.example.": "192.0.2.20",
	} {
		f.expect(name, dns.TypeA, want)
	}
	f.expect("git.corp.example.", dns.TypeAAAA, "")
	f.expect("20.2.0.192.in-addr.arpa.", dns.TypePTR, "git.corp.example.")
	orders := map[string]bool{}
	for range 64 {
		orders[f.ask("udp", pod, "two.example.", dns.TypeA)] = true
	}
	if len(orders) != 2 {
		t.Errorf("two addresses come in the orders %v", orders)
	}
}
