//go:build linux

// Package netdump gets consistent listings from the kernel's network tables.
package netdump

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

// Whole repeats a netlink listing, as the kernel asks, until no change has interrupted it. On a
// node, links and addresses change with every pod.
func Whole[T any](list func() (T, error)) (T, error) {
	for {
		if all, err := list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			return all, err
		}
	}
}

// Addresses lists the IPv4 addresses of a link, or of all links if it is nil.
func Addresses(link netlink.Link) ([]netlink.Addr, error) {
	return Whole(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_V4) })
}

// LinkWith returns the link that has the node's address.
func LinkWith(address netip.Addr) (netlink.Link, error) {
	all, err := Addresses(nil)
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	i := slices.IndexFunc(all, func(a netlink.Addr) bool { return a.IP.Equal(address.AsSlice()) })
	if i < 0 {
		return nil, fmt.Errorf("no link has the node's address, %s", address)
	}
	link, err := netlink.LinkByIndex(all[i].LinkIndex)
	if err != nil {
		return nil, fmt.Errorf("reading the link that has %s: %w", address, err)
	}
	return link, nil
}

// Routes lists the IPv4 routes that one protocol has made.
func Routes(protocol netlink.RouteProtocol) ([]netlink.Route, error) {
	return Whole(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Protocol: protocol}, netlink.RT_FILTER_PROTOCOL)
	})
}
