package machine

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// network is the node's network parameters, checked against the machine.
type network struct {
	links       []link // at least one
	nameservers []netip.Addr
}

type link struct {
	name      string
	device    netlink.Link
	addresses []netip.Prefix
	gateway   netip.Addr // optional
}

func parseNetwork(p *storedv1.Network) (*network, error) {
	if len(p.GetLinks()) == 0 {
		return nil, errors.New("they name no link")
	}
	n := &network{}
	for _, text := range p.GetNameservers() {
		server, err := netip.ParseAddr(text)
		if err != nil || server.Zone() != "" {
			return nil, fmt.Errorf("the nameserver %q is not an IP address", text)
		}
		n.nameservers = append(n.nameservers, server)
	}
	for _, parameters := range p.GetLinks() {
		l, err := parseLink(parameters)
		if err != nil {
			return nil, fmt.Errorf("link %q: %w", parameters.GetName(), err)
		}
		n.links = append(n.links, l)
	}
	return n, nil
}

func parseLink(p *storedv1.Link) (l link, err error) {
	l.name = p.GetName()
	for _, text := range p.GetAddresses() {
		address, err := netip.ParsePrefix(text)
		if err != nil || !address.Addr().Is4() {
			return l, fmt.Errorf("%q is not an IPv4 address with a length, like 192.0.2.5/24", text)
		}
		l.addresses = append(l.addresses, address)
	}
	if text := p.GetGateway(); text != "" {
		if l.gateway, err = netip.ParseAddr(text); err != nil || !l.gateway.Is4() {
			return l, fmt.Errorf("the gateway %q is not an IPv4 address", text)
		}
	}
	l.device, err = netlink.LinkByName(l.name)
	return l, err
}

// configure brings the links up. One that has an address keeps it, so that a
// restart of the node process does not undo a move.
func (n *network) configure() error {
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err != nil {
		return fmt.Errorf("bringing up lo: %w", err)
	}
	for _, l := range n.links {
		if err := l.configure(); err != nil {
			return fmt.Errorf("configuring %s: %w", l.name, err)
		}
	}
	return nil
}

func (l link) configure() error {
	current, err := l.address()
	if err != nil {
		return err
	}
	if !current.IsValid() {
		for _, a := range l.addresses {
			ip := &net.IPNet{IP: a.Addr().AsSlice(), Mask: net.CIDRMask(a.Bits(), 32)}
			if err := netlink.AddrReplace(l.device, &netlink.Addr{IPNet: ip}); err != nil {
				return fmt.Errorf("adding %s: %w", a, err)
			}
		}
	}
	return netlink.LinkSetUp(l.device)
}

// route sets a default route through each gateway that can be reached. Earlier
// links are preferred.
func (n *network) route() error {
	for i, l := range n.links {
		if !l.gateway.IsValid() {
			continue
		}
		err := netlink.RouteReplace(&netlink.Route{LinkIndex: l.device.Attrs().Index, Gw: l.gateway.AsSlice(), Priority: i})
		if err != nil && !errors.Is(err, unix.ENETUNREACH) {
			return fmt.Errorf("routing through %s: %w", l.gateway, err)
		}
	}
	return nil
}

// address returns the node's address, or the zero value. Only the configured
// links count, which leaves out the mesh's and the pods'.
func (n *network) address() (netip.Prefix, error) {
	for _, l := range n.links {
		if address, err := l.address(); err != nil || address.IsValid() {
			return address, err
		}
	}
	return netip.Prefix{}, nil
}

// address returns the link's first lasting address, or the zero value. One with
// a lifetime is only on loan, like the floating API address.
func (l link) address() (netip.Prefix, error) {
	all, err := netlink.AddrList(l.device, netlink.FAMILY_V4)
	for errors.Is(err, netlink.ErrDumpInterrupted) { // a pod's link came or went meanwhile
		all, err = netlink.AddrList(l.device, netlink.FAMILY_V4)
	}
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("listing the addresses of %s: %w", l.name, err)
	}
	for _, a := range all {
		if a.Flags&unix.IFA_F_PERMANENT != 0 && a.Scope == unix.RT_SCOPE_UNIVERSE {
			ip, _ := netip.AddrFromSlice(a.IP.To4())
			bits, _ := a.Mask.Size()
			return netip.PrefixFrom(ip, bits), nil
		}
	}
	return netip.Prefix{}, nil
}
