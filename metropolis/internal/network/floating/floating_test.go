package floating

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mdlayher/arp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	ktesting "k8s.io/client-go/testing"

	"metropolis.local/pkg/supervisor"
)

func TestHolderIsAnnouncedAndReachable(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	var neighbour *arp.Client
	n.onClient(func() error {
		bridge, err := net.InterfaceByName("bridge")
		if err == nil {
			neighbour, err = arp.Dial(bridge)
		}
		return err
	})
	defer func() { _ = neighbour.Close() }()
	a.start()

	check(t, neighbour.SetDeadline(time.Now().Add(patience)))
	packet, _, err := neighbour.Read()
	check(t, err)
	if packet.SenderIP != n.ip || packet.TargetIP != n.ip || packet.SenderHardwareAddr.String() != a.link.Attrs().HardwareAddr.String() {
		t.Errorf("the first ARP packet is %+v, want an announcement of %s", packet, n.ip)
	}

	listener, err := net.Listen("tcp4", net.JoinHostPort(n.ip.String(), "0"))
	check(t, err)
	defer func() { _ = listener.Close() }()
	n.onClient(func() error {
		conn, err := net.DialTimeout("tcp4", listener.Addr().String(), patience)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func TestNeverASourceAddress(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	a.start()
	n.await("a has the address", a.has)

	// Renewing the node's address makes the floating one the older of the two, and
	// a route with no source or gateway leaves the kernel free to choose.
	check(t, netlink.AddrDel(a.link, n.address(a.NodeAddress)))
	check(t, netlink.AddrAdd(a.link, n.address(a.NodeAddress)))
	far := net.IPv4(198, 18, n.number, 1)
	check(t, netlink.RouteAdd(&netlink.Route{LinkIndex: a.link.Attrs().Index, Dst: netlink.NewIPNet(far), Scope: netlink.SCOPE_LINK}))
	routes, err := netlink.RouteGet(far)
	check(t, err)
	if got := routes[0].Src.String(); got != a.NodeAddress.String() {
		t.Errorf("the source is %s, want %s", got, a.NodeAddress)
	}
}

func TestCleanStopHandsOver(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, b := n.addNode("a"), n.addNode("b")
	stopA := a.start()
	n.await("a has the address", a.has)
	stopB := b.start()
	n.await("b stands by", func() bool { return b.status().State == supervisor.StateHealthy })

	stopA()
	if a.has() || n.holder() == "a" {
		t.Errorf("after a stopped, it has the address: %t, and the lease is %q's", a.has(), n.holder())
	}
	n.await("b has the address", b.has)
	stopB()
	if b.has() || n.holder() != "" {
		t.Errorf("after b stopped, it has the address: %t, and the lease is %q's", b.has(), n.holder())
	}
}

func TestCleanStopResetsWaitingClients(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	stop := a.start()
	n.await("a has the address", a.has)
	connect := func(network string, ip netip.Addr) (conn net.Conn) {
		listener, err := net.Listen(network, ":0")
		check(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		n.onClient(func() error {
			conn, err = net.DialTimeout("tcp4", netip.AddrPortFrom(ip, listener.Addr().(*net.TCPAddr).AddrPort().Port()).String(), patience)
			return err
		})
		served, err := listener.Accept()
		check(t, err)
		t.Cleanup(func() { _, _ = conn.Close(), served.Close() })
		check(t, conn.SetDeadline(time.Now().Add(patience)))
		return conn
	}
	waiting, bystander := []net.Conn{connect("tcp4", n.ip), connect("tcp", n.ip)}, connect("tcp", a.NodeAddress)

	stop()
	for _, conn := range waiting {
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("a client of the floating address got %v, want a reset", err)
		}
	}
	if _, err := bystander.Write([]byte{0}); err != nil {
		t.Errorf("a client of the node's own address got %v", err)
	}
}

func TestLiveHolderKeepsIt(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, b := n.addNode("a"), n.addNode("b")
	a.start()
	n.await("a has the address", a.has)
	b.start()
	n.await("the lease has outlived its duration", func() bool {
		if b.has() {
			t.Fatal("b took the address from a live holder")
		}
		return n.version.Load() > int64(leaseDuration/renewInterval)+2
	})
}

func TestHolderKeepsItWhileNothingCanBeWritten(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	var full atomic.Bool
	var refused atomic.Int64
	n.api.PrependReactor("update", "leases", func(ktesting.Action) (bool, runtime.Object, error) {
		if !full.Load() {
			return false, nil, nil
		}
		refused.Add(1)
		return true, nil, errors.New("database space exceeded")
	})
	a.start()
	n.await("a has the address", a.has)
	full.Store(true)
	n.await("the lease has outlived its duration", func() bool {
		if !a.has() {
			t.Fatal("the address has lapsed")
		}
		return refused.Load() > int64(leaseDuration/renewInterval)+2
	})
}

func TestFrozenHolderLapsesBeforeTakeover(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, b := n.addNode("a"), n.addNode("b")
	a.start()
	n.await("a has the address", a.has)
	b.start()
	n.await("b stands by", func() bool { return b.status().State == supervisor.StateHealthy })

	a.leases.frozen.Lock()
	thaw := sync.OnceFunc(a.leases.frozen.Unlock)
	defer thaw()
	began := time.Now()
	n.await("b has the address", b.has)
	t.Logf("takeover after %s", time.Since(began))
	if a.has() {
		t.Fatal("both have the address")
	}

	thaw()
	n.await("a stands by", func() bool {
		if a.has() {
			t.Fatal("a took the address back when it woke")
		}
		return strings.HasPrefix(a.status().Note, "b holds")
	})
}

func TestLeaseOutlastsTheAddressWhenARivalComes(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	var rival, tooShort atomic.Bool
	a.Alone = func() bool { return !rival.Load() }
	// The holder may freeze just as any claim lands.
	n.api.PrependReactor("update", "leases", func(action ktesting.Action) (bool, runtime.Object, error) {
		if a.lifetime() > durationOf(action.(ktesting.UpdateAction).GetObject().(*coordinationv1.Lease)) {
			tooShort.Store(true)
		}
		return false, nil, nil
	})
	a.start()
	n.await("a has the address for long", func() bool { return a.lifetime() > leaseDuration })
	rival.Store(true)
	n.await("the lease is short", func() bool { return durationOf(n.lease()) == leaseDuration })
	if tooShort.Load() {
		t.Error("a claim would have ended before the address")
	}
}

func TestOwnLeaseNeedsNoWait(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	_, err := a.Leases.Create(t.Context(), &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: a.LeaseName},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("a"), LeaseDurationSeconds: new(int32(3600))},
	}, metav1.CreateOptions{})
	check(t, err)
	a.start()
	n.await("a has the address", a.has)
}

func TestLateRenewalAddsNothing(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	if err := (link{a.link, n.ip}).add(time.Now().Add(900 * time.Millisecond)); err == nil || a.has() {
		t.Errorf("add returned %v, and the address is there: %t", err, a.has())
	}
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a := n.addNode("a")
	for want, bid := range map[string]Address{
		"this node's own address": {IP: a.NodeAddress, NodeAddress: a.NodeAddress},
		"no link has":             {IP: n.ip, NodeAddress: n.host(99)},
	} {
		if err := bid.contend(t.Context()); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	if err := (Address{IP: netip.IPv6Loopback()}).Run(context.Background()); !strings.Contains(fmt.Sprint(err), "not an IPv4") {
		t.Errorf("an IPv6 address gave %v", err)
	}
}
