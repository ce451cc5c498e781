package mesh

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/network/netdump"
	"metropolis.local/metropolis/internal/ports"
)

func echo(t *testing.T, conn net.Conn, size int) {
	t.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	must(rand.NewChaCha8([32]byte{}).Read(sent))
	go func() { _, _ = conn.Write(sent) }()
	if n, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("%d of %d bytes came back, or came back wrong: %v", n, size, err)
	}
}

func TestPaths(t *testing.T) {
	c := newCluster(t, 1500)
	nodes := c.boot(3)
	a, b, controller := nodes[0], nodes[1], nodes[2]
	podA, podB := a.addPod(), b.addPod()

	// A Service and its NodePort, with none of kube-proxy's own masquerading.
	service := netip.MustParseAddr("10.224.0.10")
	a.nft(fmt.Sprintf(`table ip services {
		chain dispatch { ip daddr %[1]s dnat to %[2]s; tcp dport 30080 dnat to %[2]s:80; }
		chain in { type nat hook prerouting priority -100; jump dispatch; }
		chain out { type nat hook output priority -100; jump dispatch; }
	}`, service, podB.address))

	for _, path := range []struct {
		name   string
		from   *host
		to     netip.Addr
		port   uint16
		seenAs netip.Addr
	}{
		{"pod to remote pod", podA, podB.address, 80, podA.address},
		{"pod to its gateway", podA, a.gateway, 80, podA.address},
		{"pod to its node", podA, a.address, 80, podA.address},
		{"pod to another node", podA, b.address, 80, a.address},
		{"pod to another gateway", podA, controller.gateway, 80, podA.address},
		{"pod to outside", podA, c.outside.address, 80, a.address},
		{"pod to Service", podA, service, 80, podA.address},
		{"node to its pod", a.host, podA.address, 80, a.gateway},
		{"node without pods to pod", controller.host, podB.address, 80, controller.gateway},
		{"node to Service", a.host, service, 80, a.gateway},
		{"outside to NodePort", c.outside, a.address, 30080, a.gateway},
		{"another node to NodePort", b.host, a.address, 30080, a.gateway},
		{"pod to itself by a remote NodePort", podB, a.address, 30080, a.gateway},
	} {
		t.Log(path.name)
		echo(t, path.from.reach(path.to, path.port, path.seenAs), 100_000)
	}
	c.wantNoLeaks()
}

func TestSmallUnderlayWithoutICMP(t *testing.T) {
	c := newCluster(t, 1280)
	nodes := c.boot(2)
	podA, podB := nodes[0].addPod(), nodes[1].addPod()
	// The bridge drops ICMP and fragments already. Now a node cannot warn its pods either.
	for _, n := range nodes {
		n.nft(`table ip mute { chain out { type filter hook output priority 0; ip protocol icmp drop; }; }`)
	}
	echo(t, podA.reach(podB.address, 80, podA.address), 10<<20)
}

func TestUnassignedRangesDoNotLeak(t *testing.T) {
	c := newCluster(t, 1500)
	n := c.boot(1)[0]
	pod := n.addPod()
	spray := func() {
		for _, from := range []*host{pod, n.host} {
			for _, to := range []string{"10.192.1.77", "10.192.9.2", "10.223.255.254"} {
				if conn, err := from.dial("udp", netip.MustParseAddr(to), 9, hung); err == nil {
					_, _ = conn.Write([]byte("stray"))
				}
			}
			// This follows the strays down the same links.
			from.reach(c.outside.address, 80, n.address)
		}
		c.wantNoLeaks()
	}
	spray()

	n.stop()
	n.do(func() {
		must(0, Reset())
		if _, err := netlink.LinkByName(linkName); err == nil {
			t.Error("the link outlived Reset")
		}
	})
	spray()
}

func TestTrafficOutlivesTheCurator(t *testing.T) {
	c := newCluster(t, 1500)
	nodes := c.boot(3)
	a, b := nodes[0], nodes[1]
	podA, podB := a.addPod(), b.addPod()
	conn := podA.reach(podB.address, 80, podA.address)

	c.publish()
	a.await("away")
	b.await("away")
	echo(t, conn, 100_000)
	podB.reach(podA.address, 80, podB.address)

	// The third node has left meanwhile, which only a new stream's snapshot shows.
	c.publish(a, b)
	a.awaitPeers(1)
	a.await("[ restarts: 0;")
	echo(t, conn, 100_000)
}

func TestARestartNeedsNoCurator(t *testing.T) {
	c := newCluster(t, 1500)
	nodes := c.boot(2)
	a, b := nodes[0], nodes[1]
	podA, podB := a.addPod(), b.addPod()
	conn := podA.reach(podB.address, 80, podA.address)

	c.publish()
	b.await("away")
	b.stop()
	b.start()
	echo(t, conn, 100_000)

	b.stop()
	must(0, os.WriteFile(c.socket+".peers-2", []byte("damage"), 0o600))
	b.start()
	b.awaitPeers(0)
	c.publish(a, b)
	echo(t, conn, 100_000)
}

func TestTheMeshFollowsItsLinksMTU(t *testing.T) {
	n := newCluster(t, 1500).boot(1)[0]
	n.do(func() { must(0, netlink.LinkSetMTU(must(netdump.LinkWith(n.address)), 1400)) })
	for mtu, deadline := 0, time.Now().Add(hung); mtu != 1400-overhead; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the mesh's MTU is %d", mtu)
		}
		n.do(func() {
			if link, err := netlink.LinkByName(linkName); err == nil {
				mtu = link.Attrs().MTU
			}
		})
	}
}

func TestGatewayNeedsNoCurator(t *testing.T) {
	n := newCluster(t, 1500).addNode(1)
	n.start()
	n.awaitPeers(0)
	n.reach(n.gateway, 80, n.gateway)
}

func TestRemovedPeerIsCutOff(t *testing.T) {
	c := newCluster(t, 1500)
	nodes := c.boot(2)
	a, b := nodes[0], nodes[1]
	podA, podB := a.addPod(), b.addPod()
	podB.reach(podA.address, 80, podB.address)

	// The removed node still counts the other as its peer, and keeps its session.
	c.publish(a)
	a.awaitPeers(0)
	if _, err := podB.dial("tcp", podA.address, 80, time.Second); err == nil {
		t.Error("a removed node's pod reached the cluster")
	}
	c.wantNoLeaks()

	c.publish(a, b)
	a.awaitPeers(1)
	podB.reach(podA.address, 80, podB.address)
}

func TestRestartAtANewAddress(t *testing.T) {
	c := newCluster(t, 1500)
	nodes := c.boot(2)
	a, b := nodes[0], nodes[1]
	podA, podB := a.addPod(), b.addPod()
	conn := podA.reach(podB.address, 80, podA.address)

	b.stop()
	b.address = underlay(102)
	b.configure(24, c.outside.address)
	c.publish(a, b)
	b.start()
	b.awaitPeers(1)
	echo(t, conn, 100_000)
	if rules := b.nft("list table ip " + tableName); strings.Count(rules, "masquerade") != 2 {
		t.Errorf("after a second start, the table is:\n%s", rules)
	}
}

// A plain socket plays the peer here, so it cannot be the one to make contact.
func TestNodeCallsItsPeersWhereverTheyAre(t *testing.T) {
	c := newCluster(t, 1500)
	n, silent := c.addNode(1), c.addNode(2)
	var socket *net.UDPConn
	silent.do(func() { socket = must(net.ListenUDP("udp4", &net.UDPAddr{Port: ports.WireGuard})) })
	defer func() { _ = socket.Close() }()
	must(0, socket.SetDeadline(time.Now().Add(hung)))

	// The first address is nobody's.
	silent.address = underlay(102)
	c.publish(n, silent)
	n.start()
	n.awaitPeers(1)
	silent.address = underlay(2)
	c.publish(n, silent)

	const handshakeInitiation = 1
	packet := make([]byte, 1500)
	if _, err := socket.Read(packet); err != nil || packet[0] != handshakeInitiation {
		t.Errorf("got a packet of type %d and %v, want a handshake", packet[0], err)
	}
}

func TestPortInUseIsReported(t *testing.T) {
	n := newCluster(t, 1500).addNode(1)
	var socket *net.UDPConn
	n.do(func() { socket = must(net.ListenUDP("udp4", &net.UDPAddr{Port: ports.WireGuard})) })
	n.start()
	n.await(syscall.EADDRINUSE.Error())
	must(0, socket.Close())
	n.awaitPeers(0)
}

func TestBadSettingsChangeNothing(t *testing.T) {
	h := newHost(t, underlay(1))
	for want, spoil := range map[string]func(*Mesh){
		"no link has the node's address, 192.0.2.1": func(*Mesh) {},
		"address 2001:db8::1 is not IPv4":           func(m *Mesh) { m.Address = netip.MustParseAddr("2001:db8::1") },
		"address 10.192.7.7 is inside":              func(m *Mesh) { m.Address = netip.MustParseAddr("10.192.7.7") },
		"range 10.1.0.0/24 is not":                  func(m *Mesh) { m.PodCIDR = netip.MustParsePrefix("10.1.0.0/24") },
		"range invalid Prefix is not":               func(m *Mesh) { m.PodCIDR = netip.Prefix{} },
	} {
		m := testMesh(1)
		spoil(m)
		var err error
		h.do(func() { err = m.Run(t.Context()) })
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Run returned %v, want %q", err, want)
		}
	}
	if rules := h.nft("list ruleset"); rules != "" {
		t.Errorf("rules were written:\n%s", rules)
	}
}
