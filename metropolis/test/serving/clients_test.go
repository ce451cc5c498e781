package serving

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/test/internal/cluster"
)

// These are as in testdata.
const (
	anywhereAddress, rememberedAddress, askedAddress = "10.147.100.200", "10.147.100.201", "10.147.100.202"
	anywhereClusterIP                                = "10.224.0.80"
	ledgerPort, forbiddenPort                        = 9090, 8088
)

// dialTimeout is short of TCP's second try, so that one lost packet is a failure.
const dialTimeout = 900 * time.Millisecond

type dialer = func(ctx context.Context, network, address string) (net.Conn, error)

func impatient(dial dialer) dialer {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		return dial(ctx, network, address)
	}
}

// fetch makes a request on a new connection. One that is open while its address moves is reset, so that alone is tried again.
func fetch(dial dialer, address string) error {
	_, err := cluster.Fetch(&http.Transport{DialContext: impatient(dial)}, "http://"+address+"/hostname", nil)
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) || errors.Is(err, io.EOF) {
		_, err = cluster.Fetch(&http.Transport{DialContext: impatient(dial)}, "http://"+address+"/hostname", nil)
	}
	return err
}

func resolve(pod cluster.Pod) error {
	gateway := netip.PrefixFrom(netip.MustParseAddr(pod.IP), 24).Masked().Addr().Next()
	conn, err := pod.Process.Dial(context.Background(), "udp", ports.On(gateway.String(), ports.DNS))
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, _, err := new(dns.Client).ExchangeWithConn(new(dns.Msg).SetQuestion("anywhere.default.svc.cluster.local.", dns.TypeA), &dns.Conn{Conn: conn})
	if err != nil {
		return err
	}
	if len(reply.Answer) != 1 {
		return fmt.Errorf("the answer is %s", dns.RcodeToString[reply.Rcode])
	}
	return cluster.Contains(reply.Answer[0].String(), anywhereClusterIP)
}

func forbidden(dial dialer, address string) error {
	conn, err := impatient(dial)(context.Background(), "tcp", address)
	if err != nil {
		return nil
	}
	return errors.Join(errors.New("the connection was made"), conn.Close())
}

func (r *run) startClients() {
	r.Kubectl(r.t, "apply --filename testdata/workloads.yaml")
	pod, outside := r.RunPod(r.t, "client", clientNode), new(net.Dialer).DialContext
	host := r.Node(r.t, webNodes[0]).Address.String()
	guarded := ports.On(host, forbiddenPort)
	cluster.Eventually(r.t, "the port to answer before its policy", func() error { return fetch(pod.Process.Dial, guarded) })
	r.Kubectl(r.t, "apply --filename testdata/policy.yaml")
	cluster.Eventually(r.t, "the policy to apply", func() error { return forbidden(pod.Process.Dial, guarded) })

	asking := func(address string) func() error {
		var forgetting sync.Mutex
		return func() error {
			forgetting.Lock()
			err := cluster.ForgetHolder(address)
			forgetting.Unlock()
			return errors.Join(err, fetch(outside, address))
		}
	}
	r.clients = []*client{
		{name: "a client that keeps its ARP entry", need: holder, request: func() error { return fetch(outside, rememberedAddress) }},
		{name: "a client that asks each time", need: holder, request: asking(askedAddress)},
		{name: "outside to any pod", need: endpoint, request: asking(anywhereAddress)},
		{name: "pod to Service", need: endpoint, request: func() error { return fetch(pod.Process.Dial, anywhereClusterIP) }},
		{name: "DNS", need: nameServer, request: func() error { return resolve(pod) }},
		{name: "a forbidden connection", need: policy, request: func() error { return forbidden(pod.Process.Dial, guarded) }},
	}
	for _, c := range r.clients {
		c.start(r.t)
	}
	r.ledger = startLedger(r.t, "http://"+ports.On(host, ledgerPort))
	r.settle()
	for _, c := range r.clients {
		c.mu.Lock()
		c.attempts = nil
		c.mu.Unlock()
	}
}

// A ledger has a pod append numbers to a file on its volume. The pod may be away, but must lose none that it has acknowledged.
type ledger struct {
	url      string
	verified int

	mu           sync.Mutex // guards acknowledged
	acknowledged []string
}

func startLedger(t *testing.T, url string) *ledger {
	l, next := &ledger{url: url}, 0
	cluster.StartLoad(t, func() error {
		next++
		number := fmt.Sprint(next)
		answer, err := l.get("/cgi-bin/append?" + number)
		if err != nil || answer != number {
			return errors.Join(fmt.Errorf("the answer is %q", answer), err)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.acknowledged = append(l.acknowledged, number)
		return nil
	})
	return l
}

func (l *ledger) get(path string) (string, error) {
	return cluster.Fetch(&http.Transport{DialContext: impatient(new(net.Dialer).DialContext)}, l.url+path, nil)
}

func (l *ledger) verify(t *testing.T) {
	l.mu.Lock()
	want := l.acknowledged
	l.mu.Unlock()
	stored := map[string]bool{}
	cluster.Eventually(t, "the volume's pod to answer", func() error {
		text, err := l.get("/data/ledger")
		for number := range strings.FieldsSeq(text) {
			stored[number] = true
		}
		return err
	})
	for _, number := range want {
		if !stored[number] {
			t.Errorf("violation: the volume has lost the acknowledged write %s", number)
			return
		}
	}
	l.verified = len(want)
}
