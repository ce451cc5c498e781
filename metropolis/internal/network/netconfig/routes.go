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

// routeProtocol marks the routes that this package made. No routing daemon has claimed the number.
const routeProtocol = 77

// A route has no Via if its destination is on the link.
type route struct {
	To  netip.Prefix
	Via netip.Addr
}

func defaultRoute(via netip.Addr) route {
	return route{To: netip.PrefixFrom(netip.IPv4Unspecified(), 0), Via: via}
}

// A placement is a route on a link. The lowest metric wins.
type placement struct {
	route
	index, metric int
}

func (p placement) kernel() *netlink.Route {
	r := &netlink.Route{LinkIndex: p.index, Dst: ipNet(p.To), Priority: p.metric, Protocol: routeProtocol, Scope: netlink.SCOPE_LINK}
	if p.Via.IsValid() {
		// Some DHCP servers lease a /32, with a router outside it.
		r.Gw, r.Scope, r.Flags = p.Via.AsSlice(), netlink.SCOPE_UNIVERSE, int(netlink.FLAG_ONLINK)
	}
	return r
}

// routes lists a link's routes, one for each destination. Parameters win over DHCP.
func (l *link) routes() []route {
	var all []route
	for _, r := range l.config.GetRoutes() {
		via, _ := netip.ParseAddr(r.GetVia()) // zero if there is none
		all = append(all, route{To: netip.MustParsePrefix(r.GetTo()), Via: via})
	}
	if gateway, err := netip.ParseAddr(l.config.GetGateway()); err == nil {
		all = append(all, defaultRoute(gateway))
	}
	var routes []route
	for _, r := range append(all, l.lease().Routes...) {
		if !slices.ContainsFunc(routes, func(earlier route) bool { return earlier.To == r.To }) {
			routes = append(routes, r)
		}
	}
	return routes
}

func (l *link) gateway() netip.Addr {
	for _, r := range l.routes() {
		if r.To.Bits() == 0 {
			return r.Via
		}
	}
	return netip.Addr{}
}

// route makes the kernel's routes those of the links that have an address. Earlier links are preferred.
func (p *pass) route(links []*link) error {
	var want []placement
	for rank, l := range links {
		for _, r := range l.routes() {
			if len(l.addresses) > 0 {
				// Metric 0 is left to the kernel's own routes to the links' networks.
				want = append(want, placement{r, l.device.Attrs().Index, rank + 1})
			}
		}
	}
	have, err := listRoutes()
	if err != nil {
		return err
	}
	for _, r := range want {
		if !slices.Contains(have, r) {
			p.fault("the route to "+r.To.String(), netlink.RouteReplace(r.kernel()))
		}
	}
	for _, r := range have {
		if !slices.Contains(want, r) {
			if err := netlink.RouteDel(r.kernel()); !errors.Is(err, unix.ESRCH) { // It was just replaced.
				p.fault("the old route to "+r.To.String(), err)
			}
		}
	}
	return nil
}

func listRoutes() ([]placement, error) {
	all, err := netdump.Routes(routeProtocol)
	if err != nil {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	var placements []placement
	for _, r := range all {
		placements = append(placements, placement{route{prefixOf(r.Dst), addrOf(r.Gw)}, r.LinkIndex, r.Priority})
	}
	return placements, nil
}
