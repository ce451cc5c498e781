package announce

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// place is where a worker or an address is on the ring. Workers of all releases must agree on it.
func place(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return binary.BigEndian.Uint64(sum[:])
}

type worker struct {
	id, name string
	place    uint64
}

// An order is the workers that may hold one address, from the first choice on, and always this one.
type order struct {
	ring []worker
	// first is the index in ring of the first choice, and self this worker's position from there.
	first, self int
	// eligible says whether this worker is there by right.
	eligible bool
}

func (o order) at(position int) string { return o.ring[(o.first+position)%len(o.ring)].id }

// arrange returns the order for each address.
func arrange(self worker, peers map[string]*pb.Peer, addresses *storedv1.Addresses) map[netip.Addr]order {
	orders := map[netip.Addr]order{}
	if len(addresses.GetAddresses()) == 0 {
		return orders
	}
	all, excluded := []worker{self}, sets.New(addresses.GetExcluded()...)
	for id, peer := range peers {
		if id != self.id && peer.GetAnnouncing() != pb.Announcing_ANNOUNCING_NOTHING && !excluded.Has(peer.GetName()) {
			all = append(all, worker{id, peer.GetName(), place(id)})
		}
	}
	slices.SortFunc(all, func(a, b worker) int { return cmp.Compare(a.place, b.place) })
	for _, address := range addresses.GetAddresses() {
		o, ip := order{ring: all, eligible: !excluded.Has(self.name)}, unpack(address.GetIp())
		if address.GetRestricted() {
			named := sets.New(address.GetWorkers()...)
			// A curator of an older release gives no names.
			o.ring = slices.DeleteFunc(slices.Clone(all), func(w worker) bool { return w != self && w.name != "" && !named.Has(w.name) })
			o.eligible = o.eligible && named.Has(self.name)
		}
		o.first = o.search(place(ip.String()))
		o.self = (o.search(self.place) - o.first + len(o.ring)) % len(o.ring)
		orders[ip] = o
	}
	return orders
}

func (o order) search(place uint64) int {
	i, _ := slices.BinarySearchFunc(o.ring, place, func(w worker, place uint64) int { return cmp.Compare(w.place, place) })
	return i
}
