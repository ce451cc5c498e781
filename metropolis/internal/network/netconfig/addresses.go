package netconfig

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/network/netdump"
)

// setStatic acts only on a change of parameters, so an address that was moved from outside stays moved.
func setStatic(device netlink.Link, record *record, want []netip.Prefix) error {
	for _, address := range want {
		if slices.Contains(record.Static, address) {
			continue
		}
		if err := netlink.AddrReplace(device, &netlink.Addr{IPNet: ipNet(address)}); err != nil {
			return fmt.Errorf("adding %s: %w", address, err)
		}
		record.Static = append(record.Static, address)
	}
	for _, address := range record.Static {
		if !slices.Contains(want, address) {
			if err := removeAddress(device, address); err != nil {
				return err
			}
		}
	}
	record.Static = want
	return nil
}

// setLease replaces a link's lease. Either may be nil. An address that is also static stays as it is.
func setLease(device netlink.Link, record *record, next *lease) error {
	if next != nil && !slices.Contains(record.Static, next.Address) {
		address := &netlink.Addr{IPNet: ipNet(next.Address), ValidLft: next.Seconds, PreferedLft: next.Seconds}
		if err := netlink.AddrReplace(device, address); err != nil {
			return fmt.Errorf("adding %s: %w", next.Address, err)
		}
	}
	old := record.Lease
	record.Lease = next
	if old == nil || next != nil && next.Address == old.Address || slices.Contains(record.Static, old.Address) {
		return nil
	}
	return removeAddress(device, old.Address)
}

func removeAddress(device netlink.Link, address netip.Prefix) error {
	if err := netlink.AddrDel(device, &netlink.Addr{IPNet: ipNet(address)}); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("removing %s: %w", address, err)
	}
	return nil
}

// ownAddresses lists those of a link's addresses that could be the node's, best first: the static
// ones, the leased one, then any other that is global and lasting. The floating address is neither.
// It forgets a lease that has expired.
func ownAddresses(device netlink.Link, record *record) ([]netip.Prefix, error) {
	all, err := netdump.Addresses(device)
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	candidates := slices.Clone(record.Static)
	if record.Lease != nil {
		candidates = append(candidates, record.Lease.Address)
	}
	present := map[netip.Prefix]bool{}
	for _, a := range all {
		present[prefixOf(a.IPNet)] = a.Scope == unix.RT_SCOPE_UNIVERSE
		if a.Flags&unix.IFA_F_PERMANENT != 0 {
			candidates = append(candidates, prefixOf(a.IPNet))
		}
	}
	if record.Lease != nil && !present[record.Lease.Address] {
		record.Lease = nil
	}
	var own []netip.Prefix
	for _, address := range candidates {
		if present[address] && !slices.Contains(own, address) {
			own = append(own, address)
		}
	}
	return own, nil
}
