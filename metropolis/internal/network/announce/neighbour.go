package announce

import (
	"math/rand/v2"
	"net/netip"
	"slices"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// A neighbour is another worker, for as long as this one probes it.
type neighbour struct {
	// nonce is that of the probes since its last answer, and missed counts them. Time in which this
	// worker did not run counts against nobody.
	nonce  uint64
	missed int
	// wanted is the last tick in which there is a reason to probe it.
	wanted int

	// The rest is from its last answer. Before the first, claims is nil.
	version  uint64
	claims   *storedv1.Claims
	held     map[netip.Addr]uint32
	networks []netip.Prefix
}

func (n *neighbour) silent() bool { return n.missed >= silentAfter }

// An envelope is a probe, and the ID of the worker that it is for.
type envelope struct {
	to    string
	probe *storedv1.Probe
}

// want returns a neighbour, and has it probed for so many more ticks.
func (e *election) want(id string, ticks int) *neighbour {
	n := e.neighbours[id]
	if n == nil {
		n = &neighbour{nonce: rand.Uint64()}
		e.neighbours[id] = n
	}
	n.wanted = max(n.wanted, e.ticks+ticks)
	return n
}

// probeNeighbours forgets those that are no longer wanted. A silent one is asked less often, unless
// there are few and none answers.
func (e *election) probeNeighbours() (probes []envelope) {
	askAll := e.ticks%silentAfter == 0 || e.cutOff() && len(e.neighbours) <= 2*candidates
	for id, n := range e.neighbours {
		if n.wanted < e.ticks {
			delete(e.neighbours, id)
		} else if !n.silent() || askAll {
			n.missed++
			probes = append(probes, envelope{id, &storedv1.Probe{From: e.self.id, Nonce: n.nonce, Version: n.version, Holds: e.holdsAny()}})
		}
	}
	return probes
}

// receive takes in a probe that is known to be from its sender, and returns any answer. Only an answer
// to this worker's own nonce is believed, so a recording can make it ask, and do no more.
func (e *election) receive(probe *storedv1.Probe) []envelope {
	if !probe.GetAnswer() {
		answer := &storedv1.Probe{From: e.self.id, Answer: true, Nonce: probe.GetNonce(), Version: e.version}
		if probe.GetVersion() != e.version {
			answer.Claims = e.claims
		}
		// A holder far down the order makes itself known this way.
		if probe.GetHolds() {
			e.want(probe.GetFrom(), 2*silentAfter)
		}
		return []envelope{{probe.GetFrom(), answer}}
	}
	n := e.neighbours[probe.GetFrom()]
	if n == nil || n.nonce != probe.GetNonce() || probe.GetClaims() == nil && probe.GetVersion() != n.version {
		return nil
	}
	n.nonce, n.missed = rand.Uint64(), 0
	if claims := probe.GetClaims(); claims != nil {
		n.version, n.claims, n.held, n.networks = probe.GetVersion(), claims, map[netip.Addr]uint32{}, nil
		for i, since := range claims.GetSince()[:min(len(claims.GetSince()), len(claims.GetAddresses()))] {
			n.held[unpack(claims.GetAddresses()[i])] = since
		}
		for _, text := range claims.GetNetworks() {
			if network, err := netip.ParsePrefix(text); err == nil {
				n.networks = append(n.networks, network)
			}
		}
	}
	return nil
}

// A fitness says how well a worker could serve an address. The higher is preferred.
type fitness int

const (
	unfit fitness = iota
	// offLink is the last resort, for a pool that a router sends to the workers' link from another network.
	offLink
	onLink
)

func fitnessFor(address netip.Addr, networks []netip.Prefix, leaving bool) fitness {
	switch {
	case leaving:
		return unfit
	case slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(address) }):
		return onLink
	}
	return offLink
}
