package floating

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kruntime "k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	ktesting "k8s.io/client-go/testing"

	"metropolis.local/metropolis/internal/network/netdump"
	"metropolis.local/metropolis/internal/sandbox"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

const patience = time.Minute

// TestMain runs the tests again in a network namespace of their own.
func TestMain(m *testing.M) {
	sandbox.Enter(sandbox.Network)
	goleak.VerifyTestMain(m)
}

var networks atomic.Uint32

// A network is a bridge in a client's namespace, the nodes' links to it, and their API.
type network struct {
	t       *testing.T
	number  byte
	ip      netip.Addr // the floating address
	nodes   byte
	client  chan func() // runs on a thread in the client's namespace
	api     *fake.Clientset
	version atomic.Int64 // of the lease
}

func newNetwork(t *testing.T) *network {
	n := &network{t: t, number: byte(networks.Add(1)), client: make(chan func()), api: fake.NewSimpleClientset()}
	n.ip = n.host(100)
	n.api.PrependReactor("create", "leases", n.checkVersion)
	n.api.PrependReactor("update", "leases", n.checkVersion)
	go func() {
		runtime.LockOSThread() // for good, so that the thread and its namespace end together
		for f := range n.client {
			f()
		}
	}()
	t.Cleanup(func() { close(n.client) })
	n.onClient(func() error { return unix.Unshare(unix.CLONE_NEWNET) })
	n.onClient(func() error {
		bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "bridge", Flags: net.FlagUp}}
		return errors.Join(netlink.LinkAdd(bridge), netlink.AddrAdd(bridge, n.address(n.host(200))))
	})
	return n
}

// checkVersion gives the fake API the real one's optimistic concurrency.
func (n *network) checkVersion(action ktesting.Action) (bool, kruntime.Object, error) {
	lease := action.(ktesting.CreateAction).GetObject().(*coordinationv1.Lease)
	if cmp.Or(lease.ResourceVersion, "0") != strconv.FormatInt(n.version.Load(), 10) {
		return true, nil, apierrors.NewConflict(coordinationv1.Resource("leases"), lease.Name, errors.New("stale"))
	}
	lease.ResourceVersion = strconv.FormatInt(n.version.Add(1), 10)
	return false, nil, nil
}

func (n *network) host(i byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, n.number, i}) }

func (n *network) address(ip netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(24, 32)}}
}

func (n *network) onClient(f func() error) {
	n.t.Helper()
	result := make(chan error)
	n.client <- func() { result <- f() }
	check(n.t, <-result)
}

func (n *network) holder() string { return holderOf(n.lease()) }

func (n *network) lease() *coordinationv1.Lease {
	lease, err := n.api.CoordinationV1().Leases("test").Get(n.t.Context(), "address", metav1.GetOptions{})
	check(n.t, err)
	return lease
}

func (n *network) await(what string, ok func() bool) {
	n.t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

type node struct {
	Address
	t      *testing.T
	link   netlink.Link
	leases *freezable
	tree   *supervisor.Tree
}

func (n *network) addNode(name string) *node {
	n.nodes++
	var thread int
	n.onClient(func() error { thread = unix.Gettid(); return nil })
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Flags = fmt.Sprint(name, n.number), net.FlagUp
	check(n.t, netlink.LinkAdd(&netlink.Veth{LinkAttrs: attrs, PeerName: name, PeerNamespace: netlink.NsPid(thread)}))
	n.onClient(func() error {
		port, bridge := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}, &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "bridge"}}
		return errors.Join(netlink.LinkSetMaster(port, bridge), netlink.LinkSetUp(port))
	})
	link, err := netlink.LinkByName(attrs.Name)
	check(n.t, err)
	check(n.t, netlink.AddrAdd(link, n.address(n.host(n.nodes))))
	leases := &freezable{LeaseInterface: n.api.CoordinationV1().Leases("test")}
	return &node{
		Address: Address{IP: n.ip, NodeAddress: n.host(n.nodes), Leases: leases, LeaseName: "address", Holder: name},
		t:       n.t, link: link, leases: leases, tree: supervisor.New(logtree.New()),
	}
}

func (n *node) start() (stop func()) {
	ctx, cancel := context.WithCancel(n.t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = n.tree.Run(ctx, n.Run) })
	stop = func() { cancel(); running.Wait() }
	n.t.Cleanup(stop)
	return stop
}

// status is that of the service that contends for the lease.
func (n *node) status() supervisor.Status {
	statuses := n.tree.Snapshot()
	return statuses[len(statuses)-1]
}

func (n *node) has() bool { return n.lifetime() >= 0 }

// lifetime is how much longer the kernel will keep the floating address, or negative if that is absent.
func (n *node) lifetime() time.Duration {
	addresses, err := netdump.Addresses(nil)
	check(n.t, err)
	for _, a := range addresses {
		if a.LinkIndex == n.link.Attrs().Index && a.IP.Equal(n.IP.AsSlice()) {
			return time.Duration(a.ValidLft) * time.Second
		}
	}
	return -1
}

// freezable stalls a node at its worst moment: a renewal has landed, and the
// node has yet to hear so. Like a stopped process, it heeds no deadline.
type freezable struct {
	coordinationclient.LeaseInterface
	frozen sync.RWMutex
}

func (f *freezable) Update(ctx context.Context, lease *coordinationv1.Lease, options metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	lease, err := f.LeaseInterface.Update(ctx, lease, options)
	f.frozen.RLock()
	defer f.frozen.RUnlock()
	return lease, err
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
