package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"metropolis.local/metropolis/internal/ports"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	maxForwards       = 64
	maxForwardServers = 15 // as in CoreDNS
	maxHosts          = 1024
	maxHostAddresses  = 16
)

// ParseNameServer reads one of dns.forward's servers.
func ParseNameServer(value string) (netip.AddrPort, error) {
	server, err := netip.ParseAddrPort(value)
	if address, bare := netip.ParseAddr(value); bare == nil {
		server, err = netip.AddrPortFrom(address, ports.DNS), nil
	}
	if err != nil || server.Port() == 0 || server.Addr().IsUnspecified() || server.Addr().Zone() != "" {
		return server, fmt.Errorf("%s is not an address such as 192.0.2.53 or 192.0.2.53:8600", quote(value))
	}
	return server, nil
}

// SearchDomain spells name as resolv.conf and the kubelet want it.
func SearchDomain(name string) string { return strings.TrimSuffix(strings.ToLower(name), ".") }

// IsDomain reports whether name is fit for a line of resolv.conf.
func IsDomain(name string) bool { return checkDNSName(name) == nil }

func checkDNS(s *pb.ClusterSettings) error {
	dns, cluster := s.GetDns(), s.GetNetwork().GetDomain()
	if s.GetBuiltins().GetDisableDns() && len(dns.GetForward())+len(dns.GetHosts()) > 0 {
		return at("dns", errors.New("only the built-in name server reads it, and builtins.dns is false"))
	}
	// once returns a check that also refuses the names that it has seen.
	once := func() func(string) error {
		seen := map[string]bool{}
		return func(name string) error {
			defer func() { seen[name] = true }()
			switch {
			case seen[name]:
				return fmt.Errorf("%s is listed twice", name)
			case strings.HasSuffix("."+name, "."+cluster):
				return fmt.Errorf("%s lies in network.domain, whose names are those of Services", quote(name))
			}
			return nil
		}
	}
	newDomain, newHost := once(), once()
	return cmp.Or(
		checkList("dns.forward", dns.GetForward(), maxForwards, func(f *pb.ClusterSettings_DNS_Forward) error {
			if f.GetDomain() != "." && !IsDomain(f.GetDomain()) {
				return at("domain", checkDNSName(f.GetDomain()))
			}
			return cmp.Or(at("domain", newDomain(f.GetDomain())), checkSome("servers", f.GetServers(), maxForwardServers, func(value string) error {
				server, err := ParseNameServer(value)
				if err == nil && server.Addr() == ServiceIP(s, 10) {
					return fmt.Errorf("%s is the cluster's own name server", value)
				}
				return err
			}))
		}),
		checkList("dns.hosts", dns.GetHosts(), maxHosts, func(h *pb.ClusterSettings_DNS_Host) error {
			return cmp.Or(at("name", checkDNSName(h.GetName())), at("name", newHost(h.GetName())),
				checkSome("addresses", h.GetAddresses(), maxHostAddresses, checkNameserver))
		}),
	)
}

// checkSome is checkList for a list that must not be empty.
func checkSome(key string, items []string, limit int, check func(string) error) error {
	if len(items) == 0 {
		return at(key, errors.New("it needs at least one"))
	}
	return checkList(key, items, limit, check)
}
