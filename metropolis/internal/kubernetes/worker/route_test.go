package worker

import (
	"net"
	"testing"

	"github.com/vishvananda/netlink"
)

func TestServicesHaveARouteUntilTeardown(t *testing.T) {
	addLink(t, "uplink", "192.0.2.10/24")
	service := net.ParseIP("10.224.3.4")
	for range 2 {
		must(t, newWorker().routeServices())
	}
	if routes, err := netlink.RouteGet(service); err != nil || routes[0].Src.String() != "192.0.2.10" {
		t.Errorf("got %v, %v", routes, err)
	}
	must(t, removeServiceRoute())
	if routes, err := netlink.RouteGet(service); err == nil {
		t.Errorf("%v is left", routes)
	}
}
