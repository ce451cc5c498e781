package mesh

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
)

// hung bounds every wait, so that a broken test fails with a message.
const hung = time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// host is a network namespace with no name, which goes when the test ends.
type host struct {
	t       *testing.T
	ns      netns.NsHandle
	address netip.Addr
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

func newHost(t *testing.T, address netip.Addr) *host {
	h := &host{t: t, address: address}
	var err error
	onThread(func() { h.ns, err = netns.New() })
	if err != nil {
		t.Fatalf("creating a network namespace, which takes root: %v", err)
	}
	t.Cleanup(func() { _ = h.ns.Close() })
	h.do(func() {
		must(0, netlink.LinkSetUp(must(netlink.LinkByName("lo"))))
		must(0, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("0"), 0o600))
		must(0, os.WriteFile("/proc/sys/net/ipv4/conf/default/rp_filter", []byte("1"), 0o600))
		must(0, os.WriteFile("/proc/sys/net/ipv4/conf/all/rp_filter", []byte("1"), 0o600))
	})
	return h
}

// do runs f in the namespace. Sockets and processes that f makes stay there.
func (h *host) do(f func()) {
	onThread(func() {
		must(0, netns.Set(h.ns))
		f()
	})
}

func (h *host) nft(script string) string {
	h.t.Helper()
	cmd := exec.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(script)
	var out []byte
	var err error
	h.do(func() { out, err = cmd.CombinedOutput() })
	if err != nil {
		h.t.Fatalf("nft: %v: %s", err, out)
	}
	return string(out)
}

// addVeth makes a link in the caller's namespace, whose other end is eth0 of peer.
func addVeth(peer *host, mtu int) netlink.Link {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = fmt.Sprintf("veth%d", peer.ns), mtu
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = "eth0", netlink.NsFd(peer.ns)
	must(0, netlink.LinkAdd(veth))
	must(0, netlink.LinkSetUp(veth))
	return veth
}

func linkAddress(address netip.Addr, bits int) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: address.AsSlice(), Mask: net.CIDRMask(bits, 32)}}
}

// configure gives eth0 the host's address, in place of any other, and a default route.
func (h *host) configure(bits int, router netip.Addr) {
	h.do(func() {
		eth0 := must(netlink.LinkByName("eth0"))
		for _, old := range must(netlink.AddrList(eth0, netlink.FAMILY_V4)) {
			must(0, netlink.AddrDel(eth0, &old))
		}
		must(0, netlink.AddrAdd(eth0, linkAddress(h.address, bits)))
		must(0, netlink.LinkSetUp(eth0))
		route := &netlink.Route{LinkIndex: eth0.Attrs().Index, Gw: router.AsSlice(), Flags: int(netlink.FLAG_ONLINK)}
		must(0, netlink.RouteAdd(route))
	})
}

// serve answers on port 80 with the client's address, and then echoes.
func (h *host) serve() {
	var l net.Listener
	h.do(func() { l = must(net.Listen("tcp4", ":80")) })
	h.t.Cleanup(func() { _ = l.Close() })
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer context.AfterFunc(h.t.Context(), func() { _ = conn.Close() })()
				_, _ = fmt.Fprintln(conn, conn.RemoteAddr().(*net.TCPAddr).IP)
				_, _ = io.Copy(conn, conn)
				_ = conn.Close()
			}()
		}
	}()
}

func (h *host) dial(network string, to netip.Addr, port uint16, timeout time.Duration) (conn net.Conn, err error) {
	h.do(func() { conn, err = net.DialTimeout(network, netip.AddrPortFrom(to, port).String(), timeout) })
	if err == nil {
		h.t.Cleanup(func() { _ = conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(hung))
	}
	return conn, err
}

// reach connects to a server, and checks whom that takes the client to be.
func (h *host) reach(to netip.Addr, port uint16, seenAs netip.Addr) net.Conn {
	h.t.Helper()
	conn, err := h.dial("tcp", to, port, hung)
	if err != nil {
		h.t.Fatalf("from %s: %v", h.address, err)
	}
	if got, err := bufio.NewReader(conn).ReadString('\n'); got != seenAs.String()+"\n" {
		h.t.Fatalf("from %s to %s: seen as %q (%v), want %s", h.address, to, got, err, seenAs)
	}
	return conn
}
