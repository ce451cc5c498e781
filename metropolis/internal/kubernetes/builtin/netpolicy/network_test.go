package netpolicy

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/metropolis/internal/sandbox"
)

// TestMain runs the tests in a fresh network namespace, which plays the node.
func TestMain(m *testing.M) {
	sandbox.Enter(sandbox.Network)
	must(0, netlink.LinkSetUp(must(netlink.LinkByName("lo"))))
	must(0, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600))
	// Probes carry no checksum, so that no stack answers them.
	must(0, os.WriteFile("/proc/sys/net/netfilter/nf_conntrack_checksum", []byte("0"), 0o600))
	goleak.VerifyTestMain(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const (
	podCIDR = "10.192.1.0/24"
	gateway = "10.192.1.1"
)

// wire is the numbers of the protocols, stated apart from the code under test.
func wire() map[corev1.Protocol]int {
	return map[corev1.Protocol]int{"TCP": unix.IPPROTO_TCP, "UDP": unix.IPPROTO_UDP, "SCTP": unix.IPPROTO_SCTP}
}

// A host is a namespace behind one of the node's links. It has raw sockets,
// since not every kernel speaks SCTP.
type host struct {
	link    string
	address netip.Addr
	sockets map[corev1.Protocol]int
}

// onThread runs f on a thread that is then discarded, whatever f has done to it.
func onThread(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		f()
	}()
	<-done
}

func newHost(t *testing.T, link, address string) *host {
	h := &host{link: link, address: netip.MustParseAddr(address), sockets: map[corev1.Protocol]int{}}
	self, router := netlink.NewIPNet(h.address.AsSlice()), netlink.NewIPNet(net.ParseIP(gateway))
	var ns netns.NsHandle
	onThread(func() { ns = must(netns.New()) })
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = link, "eth0", netlink.NsFd(ns)
	must(0, netlink.LinkAdd(veth))
	must(0, netlink.AddrAdd(veth, &netlink.Addr{IPNet: router}))
	must(0, netlink.LinkSetUp(veth))
	onThread(func() {
		must(0, netns.Set(ns))
		eth0 := must(netlink.LinkByName("eth0"))
		must(0, netlink.AddrAdd(eth0, &netlink.Addr{IPNet: self}))
		must(0, netlink.LinkSetUp(eth0))
		must(0, netlink.RouteAdd(&netlink.Route{LinkIndex: eth0.Attrs().Index, Gw: router.IP, Flags: int(netlink.FLAG_ONLINK)}))
		for protocol, number := range wire() {
			h.sockets[protocol] = must(unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, number))
			must(0, unix.SetsockoptInt(h.sockets[protocol], unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20))
		}
	})
	// The kernel starts the node's end in the background, and drops what is sent through it until then.
	for must(netlink.LinkByIndex(veth.Index)).Attrs().OperState != netlink.OperUp {
		runtime.Gosched()
	}
	must(0, netlink.RouteAdd(&netlink.Route{LinkIndex: veth.Index, Dst: self, Scope: netlink.SCOPE_LINK}))
	t.Cleanup(func() {
		h.unplug()
		for _, fd := range h.sockets {
			_ = unix.Close(fd)
		}
		_ = ns.Close()
	})
	return h
}

func (h *host) unplug() {
	if link, err := netlink.LinkByName(h.link); err == nil {
		must(0, netlink.LinkDel(link))
	}
}

// A probe is the first packet of a connection.
type probe struct {
	from, to *host
	protocol corev1.Protocol
	port     int32
	source   uint16     // the port, which tells probes apart
	via      netip.Addr // a Service's address, if it is not sent straight
}

func (p probe) String() string {
	return fmt.Sprintf("%s to %s, %s port %d", p.from.address, p.to.address, p.protocol, p.port)
}

func (p probe) send() {
	packet := make([]byte, 32)
	binary.BigEndian.PutUint16(packet, p.source)
	binary.BigEndian.PutUint16(packet[2:], uint16(p.port))
	switch p.protocol {
	case "TCP":
		packet[12], packet[13] = 5<<4, 2 // the header's length, and SYN
	case "UDP":
		packet[5], packet[7] = byte(len(packet)), 1 // a checksum of 0 would pass
	case "SCTP":
		packet[12], packet[15], packet[19] = 1, 20, 1 // INIT, its length and its tag
	}
	to := p.to.address
	if p.via.IsValid() {
		to = p.via
	}
	must(0, unix.Sendto(p.from.sockets[p.protocol], packet, 0, &unix.SockaddrInet4{Addr: to.As4()}))
}

// deliver sends the probes, and returns those that arrive.
//
// Links and loopback share one queue for each CPU. So once enough packets have
// gone round loopback on the sender's CPU, no probe is still on its way.
func deliver(probes ...probe) map[probe]bool {
	onThread(func() {
		var allowed, one unix.CPUSet
		must(0, unix.SchedGetaffinity(0, &allowed))
		for cpu := 0; one.Count() == 0; cpu++ {
			if allowed.IsSet(cpu) {
				one.Set(cpu)
			}
		}
		must(0, unix.SchedSetaffinity(0, &one))
		loop := must(net.ListenPacket("udp4", "127.0.0.1:0"))
		defer func() { _ = loop.Close() }()
		for _, p := range probes {
			p.send()
			for range 8 { // two links, and ARP on each
				must(loop.WriteTo([]byte{0}, loop.LocalAddr()))
				_, _, err := loop.ReadFrom(make([]byte, 1))
				must(0, err)
			}
		}
	})
	type arrival struct {
		socket int
		source uint16
	}
	seen, arrived := map[arrival]bool{}, map[probe]bool{}
	packet := make([]byte, 64)
	for _, p := range probes {
		socket := p.to.sockets[p.protocol]
		for {
			if _, _, err := unix.Recvfrom(socket, packet, unix.MSG_DONTWAIT); err != nil {
				break
			}
			seen[arrival{socket, binary.BigEndian.Uint16(packet[20:])}] = true
		}
		arrived[p] = seen[arrival{socket, p.source}]
	}
	return arrived
}

// reset leaves the node with no rules and no connections.
func reset(t *testing.T) {
	if err := nft.Load(t.Context(), "flush ruleset\n"); err != nil {
		t.Fatal(err)
	}
	must(0, netlink.ConntrackTableFlush(netlink.ConntrackTable))
}
