package conformance

import (
	"net"
	"testing"

	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/test/internal/cluster"
)

// callFromAfar has the suite call the LoadBalancer addresses from outside the nodes' network. It takes any
// client within that network for a node that has hidden the real one.
func callFromAfar(t *testing.T, nodes ...cluster.Node) {
	t.Helper()
	client := netlink.NewIPNet(net.IPv4(192, 0, 2, 1).To4())
	for _, node := range nodes {
		cluster.Must(t, node.Init().InNetwork(func() error {
			link, err := netlink.LinkByName("eth0")
			if err != nil {
				return err
			}
			return netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: client, Scope: netlink.SCOPE_LINK})
		}))
	}
	pool := nodes[0].Address.As4()
	pool[3] = 192
	routes, err := netlink.RouteGet(pool[:])
	cluster.Must(t, err)
	bridge, err := netlink.LinkByIndex(routes[0].LinkIndex)
	cluster.Must(t, err)
	cluster.Must(t, netlink.AddrAdd(bridge, &netlink.Addr{IPNet: client}))
	cluster.Must(t, netlink.RouteAdd(&netlink.Route{
		LinkIndex: bridge.Attrs().Index, Dst: &net.IPNet{IP: pool[:], Mask: net.CIDRMask(26, 32)}, Src: client.IP, Scope: netlink.SCOPE_LINK,
	}))
}
