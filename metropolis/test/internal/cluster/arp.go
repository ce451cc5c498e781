package cluster

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/network/netdump"
)

// neighbour returns the host's ARP entry for an address, or nil.
func neighbour(address string) (*netlink.Neigh, error) {
	all, err := netdump.Whole(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_V4) })
	for _, n := range all {
		if n.IP.String() == address {
			return &n, nil
		}
	}
	return nil, err
}

// ForgetHolder has the host ask who holds an address, as a client that is new to the link would.
// Two calls for one address must not overlap.
func ForgetHolder(address string) error {
	entry, err := neighbour(address)
	// To delete an entry that is being asked for would fail the connections that wait for it.
	if entry != nil && entry.State != netlink.NUD_INCOMPLETE {
		err = netlink.NeighDel(entry)
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// Holder returns the one of these nodes to which the host now sends an address's packets.
func (c *Cluster) Holder(t *testing.T, address string, among ...string) (holder string, err error) {
	t.Helper()
	entry, err := neighbour(address)
	if entry == nil {
		return "", errors.Join(fmt.Errorf("the host has no ARP entry for %s", address), err)
	}
	for _, name := range among {
		Must(t, c.Node(t, name).Init().InNetwork(func() error {
			link, err := net.InterfaceByName("eth0")
			if err == nil && link.HardwareAddr.String() == entry.HardwareAddr.String() {
				holder = name
			}
			return err
		}))
	}
	if holder == "" {
		return "", fmt.Errorf("%s is at %q, which is none of %q", address, entry.HardwareAddr, among)
	}
	return holder, nil
}
