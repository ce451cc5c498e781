package announce

import (
	"crypto/ecdh"
	cryptorand "crypto/rand"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// failover is the 3 s that the manual promises.
const failover = int(3 * time.Second / tick)

var pool = netip.MustParsePrefix("10.0.0.0/16")

// A simulation is workers on one link, each with its real election and its real keys.
type simulation struct {
	testing.TB
	workers   []*simulated
	byID      map[string]*simulated
	peers     map[string]*pb.Peer
	addresses *storedv1.Addresses
	now       time.Time
	// clients has, for each address, the worker that last announced it.
	clients map[netip.Addr]*simulated
	bytes   int
}

type simulated struct {
	*election
	wire *wire
	// A worker that is stopped does nothing. One that is cut off runs, and neither hears nor is heard.
	stopped, cutOff bool
}

func simulate(t testing.TB, workers, addresses int) *simulation {
	s := &simulation{
		TB: t, byID: map[string]*simulated{}, peers: map[string]*pb.Peer{}, addresses: &storedv1.Addresses{},
		now: time.Unix(1e9, 0), clients: map[netip.Addr]*simulated{},
	}
	for i := range addresses {
		s.addresses.Addresses = append(s.addresses.Addresses, &storedv1.Address{Ip: Pack(pool.Addr()) + 1 + uint32(i)})
	}
	s.add(workers)
	return s
}

func (s *simulation) add(workers int) {
	for range workers {
		id := fmt.Sprintf("metropolis-%032x", len(s.workers))
		key, err := ecdh.X25519().GenerateKey(cryptorand.Reader)
		if err != nil {
			s.Fatal(err)
		}
		w := &simulated{election: newElection(id, id), wire: &wire{self: id, key: key}}
		w.networks = []netip.Prefix{pool}
		s.workers, s.byID[id] = append(s.workers, w), w
		s.peers[id] = &pb.Peer{Name: id, WireguardPublicKey: key.PublicKey().Bytes(), Announcing: pb.Announcing_ANNOUNCING_BY_PROBES}
	}
	s.configure()
}

func (s *simulation) configure() {
	for _, w := range s.workers {
		w.wire.setPeers(s.peers)
		w.configure(s.peers, s.addresses)
	}
}

func (s *simulation) deliver(from *simulated, envelopes []envelope) {
	for _, e := range envelopes {
		const headers = 28 // IPv4 and UDP
		datagram := from.wire.seal(e)
		s.bytes += len(datagram) + headers
		if to := s.byID[e.to]; !to.stopped && !to.cutOff && !from.cutOff {
			if probe := to.wire.open(datagram); probe != nil {
				s.deliver(to, to.receive(probe))
			}
		}
	}
}

func (s *simulation) run(ticks int) {
	for range ticks {
		s.now = s.now.Add(tick)
		for _, w := range s.workers {
			if w.stopped {
				continue
			}
			w.lostCurators = w.cutOff
			probes, announcements := w.step(s.now)
			s.deliver(w, probes)
			for _, address := range announcements {
				if !w.cutOff {
					s.clients[address] = w
				}
			}
		}
	}
}

// answering returns the workers whose answers to ARP would reach a client.
func (s *simulation) answering(address netip.Addr) []*simulated {
	return slices.DeleteFunc(slices.Clone(s.workers), func(w *simulated) bool {
		return w.stopped || w.cutOff || w.tenures[address] == nil || w.tenures[address].phase == withdrawing
	})
}

// holders checks that each address has one, which is also where a client that never asks again sends.
func (s *simulation) holders(when string) map[netip.Addr]*simulated {
	s.Helper()
	holders := map[netip.Addr]*simulated{}
	for _, a := range s.addresses.GetAddresses() {
		address := unpack(a.GetIp())
		answering := s.answering(address)
		if len(answering) != 1 || s.clients[address] != answering[0] {
			s.Fatalf("%s: %d workers answer for %s, or clients were last sent to another", when, len(answering), address)
		}
		holders[address] = answering[0]
	}
	return holders
}

func (s *simulation) only(when string) *simulated {
	s.Helper()
	return s.holders(when)[pool.Addr().Next()]
}

func TestFaultsMoveOnlyTheAddressesOfTheWorkerThatHasThem(t *testing.T) {
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := simulate(t, 2+random.IntN(14), 12)
		s.run(failover)
		for round := range 8 {
			when := fmt.Sprintf("seed %d, round %d", seed, round)
			before, victim := s.holders(when), s.workers[random.IntN(len(s.workers))]
			fault := []*bool{&victim.stopped, &victim.cutOff}[random.IntN(2)]
			*fault = true
			s.run(failover)
			during := s.holders(when + ", during the fault")
			s.run(2 * failover)
			*fault = false
			s.run(2 * failover)
			for address, holder := range s.holders(when + ", after the fault") {
				if before[address] != victim && (during[address] != before[address] || holder != before[address]) {
					t.Fatalf("%s: %s has left a healthy holder", when, address)
				}
				if holder != during[address] {
					t.Fatalf("%s: a worker that was away has taken %s back", when, address)
				}
			}
		}
	}
}

func TestAHolderStaysAsTheClusterGrows(t *testing.T) {
	s := simulate(t, 1, 20)
	s.run(1)
	for range 30 {
		s.add(1)
		s.run(failover)
		for address, holder := range s.holders("as workers join") {
			if holder != s.workers[0] {
				t.Fatalf("with %d workers, %s has moved", len(s.workers), address)
			}
		}
	}
}

func TestTheLastWorkerStandingHoldsAll(t *testing.T) {
	s := simulate(t, 12, 5)
	s.run(failover)
	for _, w := range s.workers[1:] {
		w.stopped = true
	}
	s.run(3 * failover)
	s.holders("with one worker left")
}

func TestAHandoverLeavesNoGap(t *testing.T) {
	for name, giveUp := range map[string]func(*simulation, *simulated){
		"it stops in order":    func(_ *simulation, w *simulated) { w.leaving = true },
		"it loses the API":     func(_ *simulation, w *simulated) { w.lostAPI = true },
		"it loses its network": func(_ *simulation, w *simulated) { w.networks = nil },
		"it loses its endpoints": func(s *simulation, w *simulated) {
			successor := s.workers[(slices.Index(s.workers, w)+3)%len(s.workers)]
			s.addresses.Addresses[0].Restricted, s.addresses.Addresses[0].Workers = true, []string{successor.self.name}
			s.configure()
		},
	} {
		s := simulate(t, 8, 1)
		s.run(failover)
		holder := s.only(name)
		giveUp(s, holder)
		for range apiPatience + failover {
			if s.run(1); len(s.answering(pool.Addr().Next())) == 0 {
				t.Fatalf("%s: for a moment nobody answers", name)
			}
		}
		if s.only(name) == holder {
			t.Errorf("%s: it still holds the address", name)
		}
	}
}

func TestAnOutageOfTheAPIMovesNothing(t *testing.T) {
	s := simulate(t, 4, 1)
	s.run(failover)
	holder := s.only("at first")
	holder.lostAPI = true
	s.run(apiPatience / 2)
	for _, w := range s.workers {
		w.lostAPI = true
	}
	if s.run(2 * apiPatience); s.only("with no API") != holder {
		t.Error("the address has moved")
	}
}

func TestOnlyAWorkerOnTheLinkHolds(t *testing.T) {
	for chosen := range 10 {
		s := simulate(t, 10, 1)
		for i, w := range s.workers {
			if i != chosen {
				w.networks = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
			}
		}
		if s.run(3 * failover); len(s.workers[chosen].answered()) != 1 {
			t.Errorf("worker %d is the only one on the link, and does not hold the address", chosen)
		}
	}
}

func TestOnlyPeersAreHeardAndNoRecordingIs(t *testing.T) {
	s := simulate(t, 3, 1)
	s.run(failover)
	a, b, c := s.workers[0], s.workers[1], s.workers[2]
	question := &storedv1.Probe{From: a.self.id, Nonce: a.neighbours[b.self.id].nonce}
	answer := b.receive(question)[0]
	recording := b.wire.seal(answer)
	a.receive(a.wire.open(recording))
	b.stopped = true
	for range failover {
		s.run(1)
		a.receive(a.wire.open(recording))
	}
	if !a.neighbours[b.self.id].silent() {
		t.Error("a recorded answer keeps a worker alive")
	}

	changed := slices.Clone(recording)
	changed[len(changed)/2] ^= 1
	for name, datagram := range map[string][]byte{
		"changed": changed, "empty": nil, "in another's name": c.wire.seal(answer), "its own": a.wire.seal(envelope{b.self.id, question}),
	} {
		if a.wire.open(datagram) != nil {
			t.Errorf("a datagram that is %s is heard", name)
		}
	}
	delete(s.peers, b.self.id)
	if s.configure(); a.wire.open(recording) != nil {
		t.Error("a deleted node is heard")
	}
}

// BenchmarkProtocol reports what a second costs one worker, without the system calls.
func BenchmarkProtocol(b *testing.B) {
	for _, size := range [][2]int{{10, 10}, {10, 1000}, {1000, 10}, {1000, 1000}} {
		b.Run(fmt.Sprintf("workers=%d,addresses=%d", size[0], size[1]), func(b *testing.B) {
			s := simulate(b, size[0], size[1])
			s.run(failover)
			s.holders("at rest")
			s.bytes = 0
			for b.Loop() {
				s.run(int(time.Second / tick))
			}
			workerSeconds := float64(b.N * size[0])
			b.ReportMetric(float64(b.Elapsed().Microseconds())/workerSeconds, "µs/s")
			b.ReportMetric(float64(s.bytes)/workerSeconds, "B/s")
		})
	}
}
