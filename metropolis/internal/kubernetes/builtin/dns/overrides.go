package dns

import (
	"context"
	"net/netip"

	"github.com/coredns/coredns/plugin"
	"github.com/miekg/dns"

	"metropolis.local/metropolis/internal/config"
	pb "metropolis.local/proto/metropolis/v1"
)

// overrides answers for dns.hosts, sends dns.forward's domains to their servers, and passes on the rest.
type overrides struct {
	hosts   map[string][]dns.RR
	domains map[string]*forwarder
	next    plugin.Handler
}

func newOverrides(settings *pb.ClusterSettings_DNS, next plugin.Handler) (*overrides, error) {
	o := &overrides{hosts: map[string][]dns.RR{}, domains: map[string]*forwarder{}, next: next}
	for _, host := range settings.GetHosts() {
		for _, text := range host.GetAddresses() {
			address, err := netip.ParseAddr(text)
			if err != nil {
				return nil, err
			}
			o.addHost(dns.Fqdn(host.GetName()), address.Unmap())
		}
	}
	for _, forward := range settings.GetForward() {
		var servers []netip.AddrPort
		for _, text := range forward.GetServers() {
			server, err := config.ParseNameServer(text)
			if err != nil {
				o.close()
				return nil, err
			}
			servers = append(servers, server)
		}
		o.domains[dns.Fqdn(forward.GetDomain())] = newForwarder(servers)
	}
	return o, nil
}

func (o *overrides) addHost(name string, address netip.Addr) {
	header := func(kind uint16) dns.RR_Header { return dns.RR_Header{Rrtype: kind, Class: dns.ClassINET, Ttl: ttl} }
	var record dns.RR = &dns.A{Hdr: header(dns.TypeA), A: address.AsSlice()}
	if address.Is6() {
		record = &dns.AAAA{Hdr: header(dns.TypeAAAA), AAAA: address.AsSlice()}
	}
	reverse, _ := dns.ReverseAddr(address.String()) // It is an address.
	o.hosts[name] = append(o.hosts[name], record)
	o.hosts[reverse] = append(o.hosts[reverse], &dns.PTR{Hdr: header(dns.TypePTR), Ptr: name})
}

func (o *overrides) Name() string { return "overrides" }

func (o *overrides) ServeDNS(ctx context.Context, w dns.ResponseWriter, query *dns.Msg) (int, error) {
	question := query.Question[0]
	name := dns.CanonicalName(question.Name)
	// A listed name has no records but these, or a client could reach the outside host by its other family.
	if records, listed := o.hosts[name]; listed {
		reply := new(dns.Msg).SetReply(query)
		reply.Authoritative, reply.RecursionAvailable = true, true
		for _, record := range records {
			if record.Header().Rrtype == question.Qtype {
				record = dns.Copy(record)
				record.Header().Name = question.Name
				reply.Answer = append(reply.Answer, record)
			}
		}
		return dns.RcodeSuccess, w.WriteMsg(reply)
	}
	for _, label := range append(dns.Split(name), len(name)-1) {
		if f := o.domains[name[label:]]; f != nil {
			return f.cache.ServeDNS(ctx, w, query)
		}
	}
	return o.next.ServeDNS(ctx, w, query)
}

// close must follow the last query.
func (o *overrides) close() {
	for _, f := range o.domains {
		f.close()
	}
}
