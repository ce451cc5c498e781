package netconfig

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
)

const (
	atFive = "{links: [{name: eth0, addresses: [192.0.2.5/24], gateway: 192.0.2.1}]}"
	atSix  = "{links: [{name: eth0, addresses: [192.0.2.6/24], mtu: 1400, routes: [{to: 10.9.0.0/16, via: 192.0.2.2}]}]}"
)

func TestStatic(t *testing.T) {
	first := plug(t, "eth0", "192.0.2")
	n := boot(t, fmt.Sprintf(`{nameservers: [192.0.2.53], timeServers: [ntp.example], links: [
  {mac: "%s", addresses: [192.0.2.5/24, 192.0.2.6/24], gateway: 192.0.2.1, mtu: 9000,
   routes: [{to: 10.9.0.0/16, via: 203.0.113.1}, {to: 203.0.113.1/32}]},
  {name: eth1, dhcp: true}]}`, strings.ToUpper(first.device().Attrs().HardwareAddr.String())))
	n.awaitAddress("192.0.2.5/24")
	n.awaitWaiting("the link eth1")
	first.expectReach(6)
	if mtu := first.device().Attrs().MTU; mtu != 9000 {
		t.Errorf("the MTU is %d", mtu)
	}

	unlisted, second := plug(t, "eth2", "10.1.1"), plug(t, "eth1", "198.51.100")
	unlisted.grant(9, time.Hour)
	second.grant(9, time.Hour, dhcpv4.OptRouter(second.ip(1)), dhcpv4.OptDNS(second.ip(53)), dhcpv4.OptNTPServers(second.ip(123)))
	state := n.await("a lease", func(s State) bool { return s.Waiting == nil })
	if state.Address.String() != "192.0.2.5/24" || !slices.Equal(slices.Concat(state.Nameservers, state.TimeServers), []string{"192.0.2.53", "ntp.example"}) {
		t.Errorf("DHCP won over the parameters: %+v", state)
	}
	expectKernel(t, "eth0 192.0.2.5/24", "eth0 192.0.2.6/24", "eth1 198.51.100.9/24",
		"0.0.0.0/0 via 192.0.2.1", "0.0.0.0/0 via 198.51.100.1", "10.9.0.0/16 via 203.0.113.1", "203.0.113.1/32")

	if got := must(netlink.RouteGet(unlisted.ip(1)))[0].Gw; !got.Equal(first.ip(1)) {
		t.Errorf("traffic leaves through %s, not the first link's gateway", got)
	}
}

func TestCardVanishesAndReturns(t *testing.T) {
	n := boot(t, "{}")
	for range 2 {
		n.awaitWaiting("a network card")
		expectKernel(t)
		s := plug(t, "eth0", "192.0.2")
		s.grant(50, time.Hour, dhcpv4.OptRouter(s.ip(1)))
		if state := n.awaitAddress("192.0.2.50/24"); state.Faults != nil {
			t.Errorf("the state is %+v", state)
		}
		expectKernel(t, "eth0 192.0.2.50/24", "0.0.0.0/0 via 192.0.2.1")
		s.remove()
	}
}

func TestLateCardThatIsPreferred(t *testing.T) {
	wire(t, "eth1", "198.51.100")
	n := boot(t, "{links: [{name: eth0, addresses: [192.0.2.5/24]}, {name: eth1, addresses: [198.51.100.5/24]}]}")
	if state := n.awaitWaiting("the link eth0"); state.Address.IsValid() {
		t.Errorf("the node starts at %s, only to move", state.Address)
	}
	late := wire(t, "eth0", "192.0.2")
	n.awaitAddress("192.0.2.5/24")
	late.remove()
	n.awaitAddress("198.51.100.5/24")
}

func TestCardsGoByName(t *testing.T) {
	for _, s := range []*segment{plug(t, "eth10", "198.51.100"), plug(t, "eth9", "192.0.2")} {
		s.grant(50, time.Hour, dhcpv4.OptRouter(s.ip(1)))
	}
	if state := boot(t, "{}").await("an address", func(s State) bool { return s.Address.IsValid() }); state.Address.String() != "192.0.2.50/24" {
		t.Errorf("the state is %+v", state)
	}
}

func TestTrial(t *testing.T) {
	s := plug(t, "eth0", "192.0.2")
	n := boot(t, atFive)
	n.awaitAddress("192.0.2.5/24")
	saves := 0
	keep := func(network string) error {
		return n.Keep(parse(network), func(onTrial bool) error {
			if onTrial {
				saves++
			}
			return nil
		})
	}
	expectFive := func() {
		t.Helper()
		n.awaitAddress("192.0.2.5/24")
		expectKernel(t, "eth0 192.0.2.5/24", "0.0.0.0/0 via 192.0.2.1")
		if mtu := s.device().Attrs().MTU; mtu != 1500 || saves != 0 {
			t.Errorf("the MTU is %d, after %d saves", mtu, saves)
		}
	}

	t.Log("a trial upon a trial reverts to what was saved")
	n.Try(parse(atSix), time.Hour, zap.NewNop())
	n.awaitAddress("192.0.2.6/24")
	expectKernel(t, "eth0 192.0.2.6/24", "10.9.0.0/16 via 192.0.2.2")
	n.Try(parse("{}"), 100*time.Millisecond, zap.NewNop())
	expectFive()
	if err := keep(atSix); !errors.Is(err, ErrNotOnTrial) {
		t.Errorf("keeping it too late: %v", err)
	}

	t.Log("a restart reverts")
	n.Try(parse(atSix), time.Hour, zap.NewNop())
	n.awaitAddress("192.0.2.6/24")
	n.stop()
	n = bootWith(t, atFive, n.RecordFile)
	expectFive()

	t.Log("what the kernel refuses is not kept")
	const clash = "{links: [{name: eth0, addresses: [192.0.2.6/24]}, {name: eth9, vlan: {parent: eth0, id: 9}}]}"
	plug(t, "eth9", "10.1.1")
	n.Try(parse(clash), time.Hour, zap.NewNop())
	n.awaitAddress("192.0.2.6/24")
	if err := keep(clash); !errors.Is(err, ErrRefused) || !strings.Contains(err.Error(), "eth9: making the vlan") {
		t.Errorf("keeping a VLAN with a card's name: %v", err)
	}
	expectFive()

	t.Log("DHCP takes over the same address, and is kept")
	s.grant(5, time.Hour)
	n.Try(parse("{}"), time.Hour, zap.NewNop())
	n.awaitAddress("192.0.2.5/24")
	if err := errors.Join(keep("{}"), keep("{}")); err != nil || saves != 1 {
		t.Errorf("keeping it twice: %v, after %d saves", err, saves)
	}
	expectKernel(t, "eth0 192.0.2.5/24")

	t.Log("a leased address becomes static without a lifetime")
	n.Try(parse(atFive), time.Hour, zap.NewNop())
	n.awaitAddress("192.0.2.5/24")
	if a := must(netlink.AddrList(s.device(), netlink.FAMILY_V4)); len(a) != 1 || a[0].ValidLft <= 3600 {
		t.Errorf("the addresses are %+v", a)
	}
}

func TestOthersRoutesAndLinksStay(t *testing.T) {
	s := plug(t, "eth0", "192.0.2")
	pod := plug(t, "veth1234", "10.192.0")
	s.grant(50, time.Hour)
	pod.grant(9, time.Hour)
	must(0, netlink.LinkSetUp(pod.device()))
	must(0, netlink.RouteAdd(&netlink.Route{LinkIndex: pod.device().Attrs().Index, Dst: must(netlink.ParseIPNet("10.192.0.7/32"))}))
	if state := boot(t, "{}").awaitAddress("192.0.2.50/24"); state.Waiting != nil || pod.heard.Get() != nil {
		t.Errorf("a pod's link was taken for a card: %+v", state)
	}
	expectKernel(t, "eth0 192.0.2.50/24", "10.192.0.7/32")
}

// A node that has unlocked its disk starts a second process in the same boot.
func TestASilentLinkIsWaitedForOnceInABoot(t *testing.T) {
	const network = "{links: [{name: absent, dhcp: true}, {name: eth0, addresses: [192.0.2.5/24]}]}"
	plug(t, "eth0", "192.0.2")
	n := boot(t, network)
	anyState := func(State) bool { return true }
	if first := n.await("its first state", anyState); first.Address.IsValid() {
		t.Errorf("it takes %s with no wait for the link that it prefers", first.Address)
	}
	n.awaitAddress("192.0.2.5/24")
	n.stop()
	if first := bootWith(t, network, n.RecordFile).await("its first state", anyState); !first.Address.IsValid() {
		t.Errorf("after a restart it waits again, for %s", first.Waiting)
	}
}
