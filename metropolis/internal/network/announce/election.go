package announce

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// tick is how often a worker probes. All else is counted in ticks.
const tick = 250 * time.Millisecond

const (
	// candidates is how many workers that answer stand by for an address, on either side of this one.
	candidates = 3
	// silentAfter is how many probes in a row must go unanswered.
	silentAfter = 5
	// turn is how long each candidate gives the one before it, which may know less.
	turn = 3
	// handover is the longest that a holder goes on answering for an address that it has offered.
	handover = 10
	// withdrawal is how long the later of two holders keeps its claim up without answering. The
	// earlier one must see that, to turn the clients back.
	withdrawal = 4
	// apiPatience is how long a holder may lack the API that a candidate has. Workers notice an outage at different times.
	apiPatience = 60
	// A new holder announces itself at once and after each of the next two seconds, in case a packet is lost.
	repeatEvery, announcing = 4, 2*4 + 1
)

// An election is one worker's part in agreeing on the holders. It does no I/O and reads no clock.
type election struct {
	self worker
	// These are for the caller to keep current.
	networks                       []netip.Prefix
	lostAPI, lostCurators, leaving bool

	orders map[netip.Addr]order
	// besideLeases is set while some worker may hold addresses too, and cannot be heard.
	besideLeases bool
	neighbours   map[string]*neighbour
	tenures      map[netip.Addr]*tenure
	// vacant counts the ticks for which an address has been seen to have no holder.
	vacant map[netip.Addr]int

	ticks    int
	lastStep time.Time
	// claims is what others are told. Its version changes with it, and with what is answered for.
	claims  *storedv1.Claims
	version uint64
	changed bool
}

// A tenure is this worker's hold on an address.
type tenure struct {
	since uint32
	phase phase
	// left counts down a phase other than holding.
	left int
	// announcing counts down the ticks in which neighbours on the link are told.
	announcing int
	// behind counts the ticks for which a candidate has had the API that this worker lacks.
	behind int
}

type phase int

const (
	holding     phase = iota // claimed, and answered for
	offering                 // answered for until another claims it
	withdrawing              // claimed, but no longer answered for
)

func newElection(id, name string) *election {
	return &election{
		self: worker{id, name, place(id)}, neighbours: map[string]*neighbour{}, tenures: map[netip.Addr]*tenure{}, vacant: map[netip.Addr]int{},
		claims: &storedv1.Claims{}, version: rand.Uint64() | 1,
	}
}

// resume holds again what the last run held. If another worker has taken over meanwhile, its claim is the earlier.
func (e *election) resume(saved *storedv1.Claims, now time.Time) {
	for _, address := range saved.GetAddresses() {
		e.tenures[unpack(address)], e.changed = &tenure{since: uint32(now.Unix()) + 1}, true
	}
}

func (e *election) configure(peers map[string]*pb.Peer, addresses *storedv1.Addresses) {
	e.orders, e.besideLeases = arrange(e.self, peers, addresses), false
	for id, peer := range peers {
		e.besideLeases = e.besideLeases || id != e.self.id && peer.GetAnnouncing() == pb.Announcing_ANNOUNCING_UNSPECIFIED
	}
	maps.DeleteFunc(e.vacant, func(address netip.Addr, _ int) bool { return e.orders[address].ring == nil })
}

func (e *election) holdsAny() bool { return len(e.tenures) > 0 }
func (e *election) idle() bool     { return len(e.orders) == 0 && !e.holdsAny() }

// cutOff reports whether it hears nobody at all, and so is likelier to be the one with the fault.
func (e *election) cutOff() bool {
	for _, n := range e.neighbours {
		if !n.silent() {
			return false
		}
	}
	return e.lostCurators && len(e.neighbours) > 0
}

// answered returns the addresses for which this worker is to answer ARP.
func (e *election) answered() map[netip.Addr]bool {
	addresses := map[netip.Addr]bool{}
	for address, t := range e.tenures {
		if t.phase != withdrawing {
			addresses[address] = true
		}
	}
	return addresses
}

// step is one tick. It returns the probes to send, and the addresses to announce.
func (e *election) step(now time.Time) (probes []envelope, announcements []netip.Addr) {
	stalled := !e.lastStep.IsZero() && now.Sub(e.lastStep) > silentAfter*tick
	if stalled {
		clear(e.neighbours) // What it heard is old.
	}
	// Whoever has replaced this worker meanwhile should stay, so its own claims must be the later.
	if next := uint32(now.Unix()) + 1; stalled || e.cutOff() {
		for _, t := range e.tenures {
			t.since, e.changed = next, e.changed || t.since != next
		}
	}
	e.ticks, e.lastStep = e.ticks+1, now
	for address := range e.tenures {
		if e.orders[address].ring == nil {
			e.drop(address)
		}
	}
	for address, o := range e.orders {
		own := fitnessFor(address, e.networks, e.leaving || !o.eligible)
		if t := e.tenures[address]; t != nil {
			e.keep(address, t, own, e.survey(address, o, own, t))
		} else if own != unfit {
			e.stand(address, e.survey(address, o, own, nil), now)
		}
		if t := e.tenures[address]; t != nil && t.phase == holding && t.announce(e.besideLeases) {
			announcements = append(announcements, address)
		}
	}
	e.publish()
	return e.probeNeighbours(), announcements
}

// announce goes on for as long as a holder that cannot be heard may draw clients away, and then vanish.
func (t *tenure) announce(forEver bool) bool {
	if t.announcing == 0 && forEver {
		t.announcing = repeatEvery
	}
	due := t.announcing%repeatEvery == 1
	t.announcing = max(0, t.announcing-1)
	return due
}

// stand claims an address that has no holder, once those who are preferred have had their turn.
func (e *election) stand(address netip.Addr, s survey, now time.Time) {
	if s.claimed || s.unheard || s.preferred >= candidates || s.fitter {
		delete(e.vacant, address)
		return
	}
	if e.vacant[address]++; e.vacant[address] > s.preferred*turn {
		delete(e.vacant, address)
		e.tenures[address], e.changed = &tenure{since: uint32(now.Unix()), announcing: announcing}, true
	}
}

func (e *election) keep(address netip.Addr, t *tenure, own fitness, s survey) {
	if t.behind++; !e.lostAPI || !s.hasAPI {
		t.behind = 0
	}
	switch t.left--; {
	case t.phase == withdrawing && !s.outranked && own != unfit:
		e.enter(t, holding, 0)
	case t.phase == offering && (s.claimed || !s.successor && !s.unheard), t.phase != holding && t.left <= 0:
		e.drop(address)
	case t.phase != holding:
	case own == unfit || s.fitter || t.behind > apiPatience:
		e.enter(t, offering, handover)
	case s.outranked:
		e.enter(t, withdrawing, withdrawal)
	case s.claimed:
		t.announcing = announcing
	}
}

func (e *election) enter(t *tenure, p phase, ticks int) {
	t.phase, t.left, t.announcing, e.changed = p, ticks, announcing, true
}

func (e *election) drop(address netip.Addr) {
	delete(e.tenures, address)
	e.changed = true
}

// publish gives the claims a new version if anything has changed.
func (e *election) publish() {
	next := &storedv1.Claims{LostApi: e.lostAPI, Leaving: e.leaving, Addresses: e.claims.GetAddresses(), Since: e.claims.GetSince()}
	for _, network := range e.networks {
		next.Networks = append(next.Networks, network.String())
	}
	if !e.changed && proto.Equal(next, e.claims) {
		return
	}
	next.Addresses, next.Since = nil, nil
	for _, address := range slices.SortedFunc(maps.Keys(e.tenures), netip.Addr.Compare) {
		if t := e.tenures[address]; t.phase != offering {
			next.Addresses, next.Since = append(next.Addresses, Pack(address)), append(next.Since, t.since)
		}
	}
	e.claims, e.version, e.changed = next, rand.Uint64()|1, false
}
