// Package announce decides which worker answers ARP for each load balancer's address, with no control plane.
//
//	the ring, from an address's place:   worker ─► worker ─► worker ─► worker ─► ...
//	                                     └── candidates, who probe each other ──┘
//
// Workers and addresses have places on one ring of hashes. An address that nobody holds goes to the first
// worker after it that answers, is on its link and may serve it. A worker probes only its few neighbours
// there, so its cost does not grow with the cluster. A holder that answers keeps its address.
//
// The holder answers ARP from this process, and the address is on no link. So a frozen holder falls silent,
// and nothing but what kube-proxy translates is served there. In doubt, two holders are better than none:
// either passes traffic on, and the later one yields once they hear each other.
package announce

import (
	"context"
	"crypto/ecdh"
	"encoding/binary"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// Announcer is the service that holds one worker's share of the addresses. Its values may be unset.
type Announcer struct {
	NodeID, Name string
	Address      netip.Addr
	// Key is the node's X25519 key. Each peer's public half is in Peers.
	Key *ecdh.PrivateKey

	Peers     *event.Value[map[string]*pb.Peer]
	Addresses *event.Value[*storedv1.Addresses]
	// LostAPI reports whether the node's Service rules may be going stale.
	LostAPI func() bool
	// LostCurators tells a worker that is cut off from one whose neighbours have died.
	LostCurators func() bool
	// ClaimsFile lets the next run go on holding what this one held, if this one is killed.
	ClaimsFile string
}

// Run holds addresses until ctx ends, and then hands them over.
func (a Announcer) Run(ctx context.Context) error {
	var saved storedv1.Claims
	if err := storage.LoadReplaceable(a.ClaimsFile, &saved, supervisor.Log(ctx)); err != nil {
		return err
	}
	socket, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(a.Address, ports.Announce)))
	if err != nil {
		return err
	}
	r := &run{Announcer: a, log: supervisor.Log(ctx), wire: openWire(socket, a.NodeID, a.Key), election: newElection(a.NodeID, a.Name)}
	r.links = &links{fallback: a.Address, log: r.log, holds: r.answersFor}
	defer r.links.close()
	defer r.wire.close()
	r.election.resume(&saved, time.Now())
	supervisor.Healthy(ctx)
	return r.loop(ctx)
}

// A run is one of an Announcer. Only answersFor is called from another goroutine than loop's.
type run struct {
	Announcer
	log      *zap.Logger
	wire     *wire
	links    *links
	election *election
	answered event.Value[map[netip.Addr]bool]
}

func (r *run) answersFor(address netip.Addr) bool { return r.answered.Get()[address] }

func (r *run) loop(ctx context.Context) error {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	peersChanged, addressesChanged := r.configure()
	stop := ctx.Done()
	if err := r.step(ctx); err != nil {
		return err
	}
	for stop != nil || r.election.holdsAny() {
		var due <-chan time.Time
		if !r.election.idle() { // With no address, nothing wakes the node.
			due = ticker.C
		}
		select {
		case <-due:
			if err := r.step(ctx); err != nil {
				return err
			}
		case datagram, open := <-r.wire.received:
			if !open {
				return r.wire.failure
			}
			if err := r.receive(ctx, datagram); err != nil {
				return err
			}
		case <-peersChanged:
			peersChanged, addressesChanged = r.configure()
		case <-addressesChanged:
			peersChanged, addressesChanged = r.configure()
		case <-stop:
			r.election.leaving, stop = true, nil
		}
	}
	return ctx.Err()
}

func (r *run) configure() (peersChanged, addressesChanged <-chan struct{}) {
	peersChanged, addressesChanged = r.Peers.Changed(), r.Addresses.Changed()
	r.wire.setPeers(r.Peers.Get())
	r.election.configure(r.Peers.Get(), r.Addresses.Get())
	return peersChanged, addressesChanged
}

func (r *run) receive(ctx context.Context, datagram []byte) error {
	probe := r.wire.open(datagram)
	if probe == nil {
		return nil
	}
	wasCutOff := r.election.cutOff()
	r.wire.send(r.election.receive(probe)...)
	// Its Service rules are stale, so it should not answer for a moment longer than it must.
	if wasCutOff && !r.election.cutOff() {
		return r.step(ctx)
	}
	return nil
}

func (r *run) step(ctx context.Context) (err error) {
	e := r.election
	if e.idle() {
		return nil
	}
	if e.networks, err = r.links.refresh(); err != nil {
		return err
	}
	e.lostAPI, e.lostCurators = r.LostAPI(), r.LostCurators()
	before := e.version
	probes, announcements := e.step(time.Now())
	r.links.cutOff.Store(e.cutOff())
	if e.version != before {
		r.publish(ctx)
	}
	r.wire.send(probes...)
	for _, address := range announcements {
		r.links.announce(address)
	}
	return nil
}

func (r *run) publish(ctx context.Context) {
	before, now := r.answered.Get(), r.election.answered()
	r.answered.Set(now)
	for address := range now {
		if !before[address] {
			r.log.Info("holding", zap.Stringer("address", address))
		}
	}
	for address := range before {
		if !now[address] {
			r.log.Info("no longer holding", zap.Stringer("address", address))
		}
	}
	supervisor.Note(ctx, describe(now))
	if err := storage.Save(r.ClaimsFile, r.election.claims); err != nil {
		r.log.Warn("a restart may move this worker's addresses", zap.Error(err))
	}
}

func describe(held map[netip.Addr]bool) string {
	const most = 4
	sorted := slices.SortedFunc(maps.Keys(held), netip.Addr.Compare)
	switch {
	case len(sorted) == 0:
		return ""
	case len(sorted) > most:
		return fmt.Sprintf("holds %v and %d more", sorted[:most], len(sorted)-most)
	}
	return fmt.Sprint("holds ", sorted)
}

// Pack returns an IPv4 address as the protos hold it.
func Pack(address netip.Addr) uint32 { return binary.BigEndian.Uint32(address.AsSlice()) }

func unpack(address uint32) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, address)))
}
