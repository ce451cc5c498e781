package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"metropolis.local/metropolis/internal/network/netdump"
)

const (
	linkName = "podnet"
	// overhead is what WireGuard adds to a packet: IPv4 and UDP headers, its
	// own header and an authentication tag.
	overhead = 20 + 8 + 16 + 16
	// fallbackMetric ranks a route behind the link's, whose metric is 0.
	fallbackMetric = 1000
)

// MTU returns the MTU for pods' links on the node that has the given address:
// the size of the largest packet that fits its link once it is encrypted.
func MTU(nodeAddress netip.Addr) (int, error) {
	if !nodeAddress.Is4() {
		return 0, fmt.Errorf("the node's address %s is not IPv4", nodeAddress)
	}
	link, err := netdump.LinkWith(nodeAddress)
	if err != nil {
		return 0, err
	}
	return link.Attrs().MTU - overhead, nil
}

// mtuInterval is how often the node's link is looked at. Its events would come with every pod's.
const mtuInterval = 5 * time.Second

// AtEachMTU calls run with the MTU, and anew whenever that changes. It returns once run does by itself.
func AtEachMTU(ctx context.Context, nodeAddress netip.Addr, run func(ctx context.Context, mtu int) error) error {
	for {
		mtu, err := MTU(nodeAddress)
		if err != nil {
			return err
		}
		running, stop := context.WithCancel(ctx)
		var watching sync.WaitGroup
		watching.Go(func() {
			defer stop()
			// An address that has gone brings no new MTU. Whoever gave it starts the caller anew.
			_ = wait.PollUntilContextCancel(running, mtuInterval, false, func(context.Context) (bool, error) {
				now, err := MTU(nodeAddress)
				return err == nil && now != mtu, nil
			})
		})
		err = run(running, mtu)
		changed := running.Err() != nil && ctx.Err() == nil
		stop()
		if watching.Wait(); !changed {
			return err
		}
	}
}

// refuseClusterRange keeps the cluster's range off the default route while
// there is no link to take it.
func (m *Mesh) refuseClusterRange() error {
	route := &netlink.Route{Dst: ipNet(m.ClusterCIDR), Type: unix.RTN_UNREACHABLE, Priority: fallbackMetric}
	if err := netlink.RouteReplace(route); err != nil {
		return fmt.Errorf("adding an unreachable route to %s: %w", m.ClusterCIDR, err)
	}
	return nil
}

// routeToLink sends the cluster's whole range to WireGuard, which drops what
// no peer owns. The node's own pods have more specific routes.
func (m *Mesh) routeToLink() error {
	link, err := netlink.LinkByName(linkName)
	if err != nil {
		return fmt.Errorf("finding %s: %w", linkName, err)
	}
	gateway := ipNet(netip.PrefixFrom(Gateway(m.PodCIDR), 32))
	if err := netlink.AddrReplace(link, &netlink.Addr{IPNet: gateway}); err != nil {
		return fmt.Errorf("giving %s the address %s: %w", linkName, gateway, err)
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("bringing %s up: %w", linkName, err)
	}
	route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(m.ClusterCIDR), Src: gateway.IP, Scope: netlink.SCOPE_LINK}
	if err := netlink.RouteReplace(route); err != nil {
		return fmt.Errorf("routing %s to %s: %w", m.ClusterCIDR, linkName, err)
	}
	return nil
}

// Reset removes the link, if there is one, and with it all that WireGuard remembers. No Mesh may run.
func Reset() error {
	link, err := netlink.LinkByName(linkName)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil
	}
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil {
		return fmt.Errorf("removing %s: %w", linkName, err)
	}
	return nil
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Masked().Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), 32)}
}
