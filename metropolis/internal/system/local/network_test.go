package local

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/config"
)

func address(t *testing.T, text string) *netlink.Addr {
	t.Helper()
	a, err := netlink.ParseAddr(text)
	must(t, err)
	return a
}

// addUplink gives the sandbox a neighbour, 198.51.100.2, that listens on port 80
// and has no route to any cluster.
func addUplink(t *testing.T) {
	t.Helper()
	host, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	must(t, err)
	defer host.Close()
	near, far := address(t, "198.51.100.1/24"), address(t, "198.51.100.2/24")
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.Flags = "uplink", "far", net.FlagUp
	must(t, onSpareThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		veth.PeerNamespace = netlink.NsPid(unix.Gettid())
		if err := host.LinkAdd(veth); err != nil {
			return err
		}
		peer := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "far"}}
		if err := netlink.LinkSetUp(peer); err != nil {
			return err
		}
		listener, err := net.Listen("tcp4", ":80")
		if err != nil {
			return err
		}
		t.Cleanup(func() { must(t, removeLink("uplink")); must(t, listener.Close()) })
		return netlink.AddrAdd(peer, far)
	}))
	must(t, netlink.AddrAdd(veth, near))
}

// dropForwarded makes the sandbox's firewall look like Docker's.
func dropForwarded(t *testing.T) {
	t.Helper()
	conn := &nftables.Conn{}
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "filter"})
	conn.AddChain(&nftables.Chain{
		Table: table, Name: "FORWARD", Type: nftables.ChainTypeFilter, Policy: new(nftables.ChainPolicyDrop),
		Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter,
	})
	must(t, conn.Flush())
	t.Cleanup(func() { conn.DelTable(table); must(t, conn.Flush()) })
}

func reaches(t *testing.T, from Node, to string) {
	t.Helper()
	eventually(t, from.Name()+" to reach "+to, func() bool { return ask(from, "dial", to+":80") == "ok" })
}

func TestClustersSideBySide(t *testing.T) {
	addUplink(t)
	dropForwarded(t)
	h := newHost(t)
	offline := newCluster(t, h, "offline", true)
	a, b := bootNode(t, offline), bootNode(t, offline)
	reaches(t, a, b.Address.String())
	expect(t, a, "dial", "198.51.100.2:80", "unreachable")
	if got := ask(a, "read", "/etc/resolv.conf") + read(t, forwardingSysctl); got != "0\n" {
		t.Errorf("want no resolver and no forwarding, got %q", got)
	}

	must(t, offline.Isolate(b.Name()))
	if !status(t, offline, b).Isolated {
		t.Error("the node is not shown as isolated")
	}
	expect(t, a, "dial", b.Address.String()+":80", "error")
	must(t, offline.Heal(b.Name()))
	reaches(t, a, b.Address.String())

	first, second := newCluster(t, h, "first", false), newCluster(t, h, "second", false)
	x, y := bootNode(t, first), bootNode(t, second)
	reaches(t, x, "198.51.100.2")
	expect(t, x, "dial", a.Address.String()+":80", "error")
	expect(t, x, "dial", y.Address.String()+":80", "error")

	must(t, first.Destroy())
	reaches(t, y, "198.51.100.2")
	must(t, second.Destroy())
	if left := slices.Concat(leftovers(t, first), leftovers(t, second)); len(left) > 0 || read(t, forwardingSysctl) != "0\n" {
		t.Errorf("left %v, and forwarding is %s", left, read(t, forwardingSysctl))
	}
}

func TestAddressFollowsTheLink(t *testing.T) {
	c := newCluster(t, newHost(t), "a", false)
	n := bootNode(t, c)
	ns, err := netns.GetFromPid(status(t, c, n).PID)
	must(t, err)
	defer func() { must(t, ns.Close()) }()
	inside, err := netlink.NewHandleAt(ns, unix.NETLINK_ROUTE)
	must(t, err)
	defer inside.Close()
	link, err := inside.LinkByName(nodeLink)
	must(t, err)

	floating := address(t, c.APIAddress.String()+"/32")
	floating.ValidLft, floating.PreferedLft = 600, 600
	must(t, inside.AddrAdd(link, floating))
	eventually(t, "the floating address", func() bool { return ask(Node{Address: c.APIAddress}, "address", "") == n.Address.String()+"/24" })

	old := n.Address
	n.Address = nthAddress(c.Subnet, 77)
	must(t, inside.AddrDel(link, address(t, old.String()+"/24")))
	must(t, inside.AddrAdd(link, address(t, n.Address.String()+"/24")))
	awaitAddress(t, n)
	expect(t, n, "read", "/proc/net/route", "eth0\t00000000")
	if console := strings.Join(c.console(n), "\n"); strings.Contains(console, "/32") {
		t.Errorf("the node took the floating address for its own:\n%s", console)
	}

	ask(n, "crash", "")
	awaitAddress(t, n)
	if all, err := inside.AddrList(link, netlink.FAMILY_V4); err != nil || len(all) != 2 {
		t.Errorf("after a restart of the node process the addresses are %v, %v", all, err)
	}
}

func TestChooseSubnet(t *testing.T) {
	addUplink(t)
	route := &netlink.Route{Dst: address(t, "10.147.128.0/23").IPNet, Type: unix.RTN_BLACKHOLE, Table: 100}
	must(t, netlink.RouteAdd(route))
	defer func() { must(t, netlink.RouteDel(route)) }()
	others := []*Cluster{{Name: "other", Subnet: netip.MustParsePrefix("10.147.130.0/24")}}

	for _, test := range []struct{ pods, api, want string }{
		{"10.192.0.0/11", "", "10.147.131.0/24"},
		{"10.128.0.0/10", "", "172.29.128.0/24"},
		{"10.192.0.0/11", "10.9.9.9", "10.9.9.0/24"},
		{"10.192.0.0/11", "10.9.9.1", "ends in 2 to 254"},
		{"10.192.0.0/11", "fd00::1", "IPv4"},
		{"10.192.0.0/11", "198.51.100.9", "a route of this host"},
		{"10.192.0.0/11", "10.147.130.9", "the local cluster other"},
		{"10.192.0.0/11", "10.192.0.9", "10.192.0.0/11"},
	} {
		settings := config.Default()
		settings.Network.PodCidr, settings.Api.Address = test.pods, test.api
		subnet, _, err := chooseSubnet(settings, others)
		got := subnet.String()
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, test.want) {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}

func TestResolvers(t *testing.T) {
	dir := t.TempDir()
	stub, upstream := filepath.Join(dir, "stub"), filepath.Join(dir, "upstream")
	must(t, os.WriteFile(stub, []byte("nameserver 127.0.0.53\nnameserver ::1\n"), 0o644))
	must(t, os.WriteFile(upstream, []byte("# nameserver 192.0.2.9\nnameserver\nnameserver\t192.0.2.53\r\n"), 0o644))
	if got := resolvers(filepath.Join(dir, "absent"), stub, upstream); !slices.Equal(got, []string{"192.0.2.53"}) {
		t.Errorf("got %v", got)
	}
	must(t, os.WriteFile(upstream, []byte("nameserver 192.0.2.1\nnameserver 192.0.2.2\nnameserver 192.0.2.3\nnameserver 192.0.2.4\n"), 0o644))
	if got := resolvers(upstream); !slices.Equal(got, []string{"192.0.2.1", "192.0.2.2", "192.0.2.3"}) {
		t.Errorf("of four, got %v", got)
	}
}
