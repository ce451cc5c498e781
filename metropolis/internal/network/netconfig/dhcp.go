package netconfig

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/pkg/supervisor"
)

const (
	// A message is sent three times, and awaited for 1, 2 and 4 seconds.
	firstTimeout = time.Second
	sends        = 3
	// minLease keeps a server from making a client spin.
	minLease = 4 * time.Second
)

// A lease is what a DHCP server granted.
type lease struct {
	Address netip.Prefix
	// Seconds is how long the address lasts.
	Seconds                          int
	Routes                           []route
	MTU                              int
	Hostname                         string
	Nameservers, Search, TimeServers []string
}

// A grant is news from a link's client. Its lease is nil if the server took the address back.
type grant struct {
	index int
	lease *lease
}

// A dhcpClient keeps one link leased. It never releases, so that a node returns to its address.
type dhcpClient struct {
	index    int
	hostname string
	grants   chan<- grant
	last     netip.Addr // asked for again, if valid
}

// run is the service. Silence is no failure: a network need not have a server, or not yet.
func (c *dhcpClient) run(ctx context.Context) error {
	supervisor.Healthy(ctx)
	for {
		supervisor.Note(ctx, "asking")
		granted, err := c.exchange(func(client *nclient4.Client) (*nclient4.Lease, error) {
			return client.Request(ctx, c.options(c.last)...)
		})
		if err == nil {
			err = c.hold(ctx, granted)
		}
		if _, refused := errors.AsType[*nclient4.ErrNak](err); refused {
			c.last = netip.Addr{}
			return errors.Join(err, c.tell(ctx, nil))
		}
		if !errors.Is(err, nclient4.ErrNoResponse) {
			return err
		}
	}
}

// hold renews a lease for as long as its server answers. It gives up while the address still has
// an eighth of its life, so that another server can grant it again without a gap.
func (c *dhcpClient) hold(ctx context.Context, granted *nclient4.Lease) error {
	for {
		l, err := parseLease(granted.ACK)
		if err != nil {
			return err
		}
		if l.Address.Addr() != c.last {
			supervisor.Log(ctx).Info("leased an address", zap.Stringer("address", l.Address), zap.Stringer("server", granted.ACK.ServerIdentifier()))
		}
		c.last = l.Address.Addr()
		supervisor.Note(ctx, l.Address.String())
		if err := c.tell(ctx, l); err != nil {
			return err
		}
		life := time.Duration(l.Seconds) * time.Second
		renewal := max(minLease/2, min(granted.ACK.IPAddressRenewalTime(life/2), life/2))
		if granted, err = c.renew(ctx, granted, renewal, life-life/8); err != nil {
			return err
		}
	}
}

// renew asks after a while, and again each time that half of what is left of its patience has gone.
func (c *dhcpClient) renew(ctx context.Context, old *nclient4.Lease, after, patience time.Duration) (*nclient4.Lease, error) {
	deadline := time.Now().Add(patience)
	trying, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	for ; ; after = time.Until(deadline) / 2 {
		select {
		case <-time.After(after):
		case <-trying.Done():
		}
		renewed, err := c.exchange(func(client *nclient4.Client) (*nclient4.Lease, error) {
			return client.Renew(trying, old, c.options(netip.Addr{})...)
		})
		if errors.Is(err, context.DeadlineExceeded) {
			return nil, nclient4.ErrNoResponse
		}
		if !errors.Is(err, nclient4.ErrNoResponse) {
			return renewed, err
		}
	}
}

// exchange keeps a socket open no longer than it must, since that gets a copy of all the link's traffic.
func (c *dhcpClient) exchange(talk func(*nclient4.Client) (*nclient4.Lease, error)) (*nclient4.Lease, error) {
	device, err := net.InterfaceByIndex(c.index)
	if err != nil {
		return nil, err
	}
	client, err := nclient4.New(device.Name, nclient4.WithTimeout(firstTimeout), nclient4.WithRetry(sends))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	return talk(client)
}

func (c *dhcpClient) options(requested netip.Addr) []dhcpv4.Modifier {
	options := []dhcpv4.Modifier{dhcpv4.WithRequestedOptions(
		dhcpv4.OptionSubnetMask, dhcpv4.OptionClasslessStaticRoute, dhcpv4.OptionRouter, dhcpv4.OptionInterfaceMTU,
		dhcpv4.OptionHostName, dhcpv4.OptionDomainNameServer, dhcpv4.OptionNTPServers,
		dhcpv4.OptionDomainName, dhcpv4.OptionDNSDomainSearchList,
	)}
	if c.hostname != "" {
		options = append(options, dhcpv4.WithOption(dhcpv4.OptHostName(c.hostname)))
	}
	if requested.IsValid() {
		options = append(options, func(m *dhcpv4.DHCPv4) {
			// In a request, this option must name what was offered.
			if m.MessageType() == dhcpv4.MessageTypeDiscover {
				m.UpdateOption(dhcpv4.OptRequestedIPAddress(requested.AsSlice()))
			}
		})
	}
	return options
}

func (c *dhcpClient) tell(ctx context.Context, l *lease) error {
	select {
	case c.grants <- grant{c.index, l}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// parseLease refuses an address that cannot be used, and leaves out any other option that cannot.
func parseLease(ack *dhcpv4.DHCPv4) (*lease, error) {
	mask := ack.SubnetMask()
	if mask == nil {
		mask = ack.YourIPAddr.DefaultMask()
	}
	life := max(minLease, ack.IPAddressLeaseTime(time.Hour))
	l := &lease{
		Address:     prefixOf(&net.IPNet{IP: ack.YourIPAddr, Mask: mask}),
		Seconds:     int(min(life/time.Second, math.MaxInt32)),
		Hostname:    ack.HostName(),
		Nameservers: usable(ack.DNS()),
		Search:      searchDomains(ack),
		TimeServers: usable(ack.NTPServers()),
	}
	if !l.Address.Addr().IsGlobalUnicast() || l.Address.Bits() < 1 {
		return nil, fmt.Errorf("the server %s granted %s with the mask %s, which cannot be used", ack.ServerIdentifier(), ack.YourIPAddr, net.IP(mask))
	}
	if mtu, err := dhcpv4.GetUint16(dhcpv4.OptionInterfaceMTU, ack.Options); err == nil && mtu >= config.MinMTU {
		l.MTU = int(mtu)
	}
	for _, r := range ack.ClasslessStaticRoute() {
		next := route{To: prefixOf(r.Dest).Masked()}
		if !r.Router.IsUnspecified() {
			next.Via = addrOf(r.Router)
		}
		l.Routes = append(l.Routes, next)
	}
	// RFC 3442: classless routes take the place of the router.
	if routers := usable(ack.Router()); l.Routes == nil && routers != nil {
		l.Routes = []route{defaultRoute(netip.MustParseAddr(routers[0]))}
	}
	return l, nil
}

func usable(ips []net.IP) (list []string) {
	for _, ip := range ips {
		if ip.IsGlobalUnicast() || ip.IsLinkLocalUnicast() {
			list = append(list, ip.String())
		}
	}
	return list
}

// searchDomains prefers the search list to the domain name, in which some servers put several.
func searchDomains(ack *dhcpv4.DHCPv4) (domains []string) {
	names := strings.Fields(strings.TrimRight(ack.DomainName(), "\x00"))
	if list := ack.DomainSearch(); list != nil {
		names = list.Labels
	}
	for _, name := range names {
		if name = config.SearchDomain(name); config.IsDomain(name) {
			domains = append(domains, name)
		}
	}
	return domains
}
