package floating

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/mdlayher/arp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/network/netdump"
)

// A link is a network interface, and the address that may float onto it.
type link struct {
	device netlink.Link
	ip     netip.Addr
}

// findLink returns the link that has the node's address. It refuses an ip that
// the node has for another reason, which must never be given a lifetime or removed.
func findLink(node, ip netip.Addr) (link, error) {
	all, err := netdump.Addresses(nil)
	if err != nil {
		return link{}, fmt.Errorf("listing addresses: %w", err)
	}
	for _, address := range all {
		floats := address.Scope == unix.RT_SCOPE_HOST && address.Flags&unix.IFA_F_PERMANENT == 0
		if address.IP.Equal(ip.AsSlice()) && !floats {
			return link{}, fmt.Errorf("%s cannot float: it is this node's own address on %s", ip, address.Label)
		}
	}
	device, err := netdump.LinkWith(node)
	return link{device: device, ip: ip}, err
}

// address has host scope: the kernel answers for it, but never picks it as the
// source of a connection to another machine, nor masquerades behind it.
func (l link) address() *netlink.Addr {
	return &netlink.Addr{IPNet: netlink.NewIPNet(l.ip.AsSlice()), Scope: unix.RT_SCOPE_HOST}
}

// add puts the address on the link, or keeps it there, until lapse at the latest.
func (l link) add(lapse time.Time) error {
	seconds := int(time.Until(lapse) / time.Second)
	if seconds < 1 { // a lifetime of 0 would mean forever
		return fmt.Errorf("the lease was renewed too slowly to keep %s", l.ip)
	}
	address := l.address()
	address.ValidLft, address.PreferedLft = seconds, seconds
	if err := netlink.AddrReplace(l.device, address); err != nil {
		return fmt.Errorf("adding %s to %s: %w", l.ip, l.device.Attrs().Name, err)
	}
	return nil
}

// hangUp resets this node's TCP connections at the address. Once that has gone, nothing can tell
// their clients, and one that awaits an answer or watches would wait until its own timeout.
func (l link) hangUp() error {
	// A socket that listens on all addresses takes IPv4 connections as IPv6 ones.
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, err := netdump.Whole(func() ([]*netlink.Socket, error) { return netlink.SocketDiagTCP(family) })
		if err != nil {
			return fmt.Errorf("listing connections: %w", err)
		}
		for _, socket := range sockets {
			id := socket.ID
			if !id.Source.Equal(l.ip.AsSlice()) || id.DestinationPort == 0 {
				continue
			}
			near, far := &net.TCPAddr{IP: id.Source, Port: int(id.SourcePort)}, &net.TCPAddr{IP: id.Destination, Port: int(id.DestinationPort)}
			if err := netlink.SocketDestroy(near, far); err != nil {
				return fmt.Errorf("resetting the connection from %s: %w", far, err)
			}
		}
	}
	return nil
}

// remove takes the address off the link, if it is there.
func (l link) remove() error {
	if err := netlink.AddrDel(l.device, l.address()); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("removing %s from %s: %w", l.ip, l.device.Attrs().Name, err)
	}
	return nil
}

// announce sends a gratuitous ARP, which turns neighbours from the last holder.
func (l link) announce() error {
	attrs := l.device.Attrs()
	broadcast := net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	packet, err := arp.NewPacket(arp.OperationRequest, attrs.HardwareAddr, l.ip, broadcast, l.ip)
	if err != nil {
		return fmt.Errorf("%s is not an Ethernet link: %w", attrs.Name, err)
	}
	client, err := arp.Dial(&net.Interface{Index: attrs.Index, Name: attrs.Name, HardwareAddr: attrs.HardwareAddr})
	if err == nil {
		err = errors.Join(client.WriteTo(packet, broadcast), client.Close())
	}
	if err != nil {
		return fmt.Errorf("announcing %s on %s: %w", l.ip, attrs.Name, err)
	}
	return nil
}
