package loadbalancer

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"metropolis.local/metropolis/internal/ports"
)

// A Pool is the addresses from First to Last, with both.
type Pool struct{ First, Last netip.Addr }

func (p Pool) contains(a netip.Addr) bool { return !a.Less(p.First) && !p.Last.Less(a) }

// A plan is the next ledger, and why each Service that is not in it is not.
type plan struct {
	pools    []Pool
	ownPorts []int32
	ledger   ledger
	refusals map[*corev1.Service]error

	owners map[netip.Addr]string // a Service's UID, or "" for a reserved address
	ports  map[port]bool         // those that Services have on the workers' addresses
}

type port struct {
	protocol corev1.Protocol
	number   int32
}

// newPlan lets Services keep what the old ledger gave them. Then it serves those
// that name an address, and then the rest, the oldest first.
func (a Allocator) newPlan(old ledger, services []*corev1.Service, reserved []netip.Addr) *plan {
	p := &plan{
		pools: a.Pools, ownPorts: a.OwnPorts,
		ledger: ledger{}, refusals: map[*corev1.Service]error{}, owners: map[netip.Addr]string{}, ports: map[port]bool{},
	}
	for _, s := range services {
		// kube-proxy acts on a status, so what one shows is not free yet.
		for _, address := range shown(s) {
			p.owners[address] = string(s.UID)
		}
	}
	for _, address := range reserved {
		p.owners[address] = ""
	}
	waiting := slices.DeleteFunc(slices.Clone(services), func(s *corev1.Service) bool { return !ours(s) })
	slices.SortFunc(waiting, func(a, b *corev1.Service) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID))
	})
	waiting = slices.DeleteFunc(waiting, func(s *corev1.Service) bool { return p.keep(old, s) })
	for _, named := range []bool{true, false} {
		for _, s := range waiting {
			if named != (s.Spec.LoadBalancerIP != "") {
				continue
			}
			if err := p.assign(s); err != nil {
				p.refusals[s] = err
			}
		}
	}
	return p
}

// shown returns the addresses in a Service's status.
func shown(s *corev1.Service) (addresses []netip.Addr) {
	for _, ingress := range s.Status.LoadBalancer.Ingress {
		if address, err := netip.ParseAddr(ingress.IP); err == nil {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func (p *plan) keep(old ledger, s *corev1.Service) bool {
	if old[string(s.UID)] == onWorkers {
		return s.Spec.LoadBalancerIP == "" && p.shareWorkers(s) == nil
	}
	address, ok := old.address(s)
	if ok = ok && cmp.Or(s.Spec.LoadBalancerIP, address.String()) == address.String(); ok {
		p.give(s, address)
	}
	return ok
}

func (p *plan) assign(s *corev1.Service) error {
	if s.Spec.LoadBalancerIP != "" {
		address, err := netip.ParseAddr(s.Spec.LoadBalancerIP)
		switch {
		case err != nil || !p.pooled(address):
			return fmt.Errorf("the requested address %.64q is not in loadBalancer.pools", s.Spec.LoadBalancerIP)
		case !p.free(s, address):
			return fmt.Errorf("the requested address %s is in use", address)
		}
		p.give(s, address)
		return nil
	}
	if len(p.pools) == 0 {
		return p.shareWorkers(s)
	}
	// If the ledger was lost, a Service still shows what it had.
	for _, address := range shown(s) {
		if p.pooled(address) && p.free(s, address) {
			p.give(s, address)
			return nil
		}
	}
	for _, pool := range p.pools {
		for address := pool.First; pool.contains(address); address = address.Next() {
			// These may be the link's network and broadcast addresses.
			if last := address.As4()[3]; last != 0 && last != 255 && p.free(s, address) {
				p.give(s, address)
				return nil
			}
		}
	}
	return errors.New("no address in loadBalancer.pools is free")
}

func (p *plan) pooled(address netip.Addr) bool {
	return slices.ContainsFunc(p.pools, func(pool Pool) bool { return pool.contains(address) })
}

func (p *plan) free(s *corev1.Service, address netip.Addr) bool {
	owner, taken := p.owners[address]
	return !taken || owner == string(s.UID) && p.ledger[owner] == ""
}

func (p *plan) give(s *corev1.Service, address netip.Addr) {
	p.owners[address], p.ledger[string(s.UID)] = string(s.UID), address.String()
}

// shareWorkers puts a Service on the workers' addresses, if its ports are free there.
func (p *plan) shareWorkers(s *corev1.Service) error {
	for _, want := range s.Spec.Ports {
		if p.nodesOwn(want.Port) || p.ports[port{want.Protocol, want.Port}] {
			return fmt.Errorf("port %d/%s is taken on the workers' addresses, and loadBalancer.pools is empty", want.Port, want.Protocol)
		}
	}
	for _, want := range s.Spec.Ports {
		p.ports[port{want.Protocol, want.Port}] = true
	}
	p.ledger[string(s.UID)] = onWorkers
	return nil
}

// nodesOwn reports whether a Service on this port would take a node's own traffic.
func (p *plan) nodesOwn(number int32) bool {
	const firstNodePort, lastNodePort = 30000, 32767
	switch number {
	case ports.EtcdPeer, ports.Curator, ports.Management, ports.WireGuard, ports.Announce, ports.Metrics, ports.APIServer, ports.Kubelet:
		return true
	}
	return firstNodePort <= number && number <= lastNodePort || slices.Contains(p.ownPorts, number)
}
