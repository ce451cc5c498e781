package worker

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/network/netdump"
)

// routeProtocol marks the worker's route, so that a teardown finds it without the settings.
// It must differ from the machine's, 77: each removes the routes of its own that it does not want.
const routeProtocol netlink.RouteProtocol = 78

// routeServices gives the service range a route. No packet follows it, but the kernel wants one
// before it lets kube-proxy's rules see a packet from the node, which may have no default route.
func (w *Worker) routeServices() error {
	_, services, err := net.ParseCIDR(w.Settings.GetNetwork().GetServiceCidr())
	if err != nil {
		return err
	}
	link, err := netdump.LinkWith(w.Address)
	if err != nil {
		return err
	}
	route := &netlink.Route{Dst: services, LinkIndex: link.Attrs().Index, Src: w.Address.AsSlice(), Scope: netlink.SCOPE_LINK, Protocol: routeProtocol}
	if err := netlink.RouteReplace(route); err != nil {
		return fmt.Errorf("routing %s: %w", services, err)
	}
	return nil
}

func removeServiceRoute() error {
	routes, err := netdump.Routes(routeProtocol)
	for _, route := range routes {
		route.Flags = 0 // The kernel reports some that it does not take back.
		err = errors.Join(err, netlink.RouteDel(&route))
	}
	if err != nil {
		return fmt.Errorf("removing the route to the service range: %w", err)
	}
	return nil
}
