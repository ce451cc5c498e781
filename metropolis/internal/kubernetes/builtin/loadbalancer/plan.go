package loadbalancer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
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

	reserved map[netip.Addr]bool
	// users are the Services that have an address in the ledger, and showing those that have it in their status.
	users, showing map[netip.Addr][]*corev1.Service
	ports          map[port]bool // those that Services have on the workers' addresses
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
		ledger: ledger{}, refusals: map[*corev1.Service]error{}, ports: map[port]bool{},
		reserved: map[netip.Addr]bool{}, users: map[netip.Addr][]*corev1.Service{}, showing: map[netip.Addr][]*corev1.Service{},
	}
	for _, s := range services {
		for _, address := range shown(s) {
			p.showing[address] = append(p.showing[address], s)
		}
	}
	for _, address := range reserved {
		p.reserved[address] = true
	}
	waiting := slices.DeleteFunc(slices.Clone(services), func(s *corev1.Service) bool { return !ours(s) })
	slices.SortFunc(waiting, func(a, b *corev1.Service) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID))
	})
	// One that has given up sharing is the one to leave.
	waiting = slices.DeleteFunc(waiting, func(s *corev1.Service) bool { return sharingKey(s) != "" && p.keep(old, s) })
	waiting = slices.DeleteFunc(waiting, func(s *corev1.Service) bool { return sharingKey(s) == "" && p.keep(old, s) })
	for _, named := range []bool{true, false} {
		for _, s := range waiting {
			if named != (requested(s) != "") {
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

// keep passes over an annotation that cannot be met: a Service may have served under it since before it was read.
func (p *plan) keep(old ledger, s *corev1.Service) bool {
	wanted := s.Spec.LoadBalancerIP
	if address, err := netip.ParseAddr(requested(s)); err == nil && p.pooled(address) && (wanted != "" || p.refuse(s, address) == nil) {
		wanted = address.String()
	}
	if old[string(s.UID)] == onWorkers {
		return wanted == "" && p.shareWorkers(s) == nil
	}
	address, ok := old.address(s)
	if ok = ok && cmp.Or(wanted, address.String()) == address.String() && conflict(s, p.users[address]) == nil; ok {
		p.give(s, address)
	}
	return ok
}

func (p *plan) assign(s *corev1.Service) error {
	if text := requested(s); text != "" {
		address, err := netip.ParseAddr(text)
		if err != nil || !p.pooled(address) {
			return fmt.Errorf("the requested address %.64q is not in loadBalancer.pools", text)
		}
		if err := p.refuse(s, address); err != nil {
			return fmt.Errorf("the requested address %s is in use: %w", address, err)
		}
		p.give(s, address)
		return nil
	}
	if len(p.pools) == 0 {
		return p.shareWorkers(s)
	}
	// If the ledger was lost, a Service still shows what it had.
	preferred := shown(s)
	if sharingKey(s) != "" {
		preferred = append(preferred, slices.SortedFunc(maps.Keys(p.users), netip.Addr.Compare)...)
	}
	for _, address := range preferred {
		if p.pooled(address) && p.refuse(s, address) == nil {
			p.give(s, address)
			return nil
		}
	}
	for _, pool := range p.pools {
		for address := pool.First; pool.contains(address); address = address.Next() {
			// These may be the link's network and broadcast addresses.
			if last := address.As4()[3]; last != 0 && last != 255 && p.refuse(s, address) == nil {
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

// refuse says why s cannot have an address. kube-proxy acts on a status, so what another shows is not free yet.
func (p *plan) refuse(s *corev1.Service, address netip.Addr) error {
	if p.reserved[address] {
		return errNodeAddress
	}
	if err := conflict(s, p.users[address]); err != nil || slices.Contains(p.showing[address], s) {
		return err
	}
	return conflict(s, p.showing[address])
}

func (p *plan) give(s *corev1.Service, address netip.Addr) {
	p.users[address], p.ledger[string(s.UID)] = append(p.users[address], s), address.String()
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
