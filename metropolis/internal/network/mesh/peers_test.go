package mesh

import (
	"encoding/hex"
	"net/netip"
	"testing"

	"go.uber.org/zap"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestKeyDerivationIsFixed(t *testing.T) {
	const want = "b2be3416aa6cfc5906bc87a5029ca117e0a27548548347c1e65d54135bc42072"
	if got := hex.EncodeToString(must(PublicKey(testMesh(1).NodeKey))); got != want {
		t.Errorf("the key is %s, want %s: existing nodes would drop out of the mesh", got, want)
	}
}

func TestChangesTouchOnlyWhatDiffers(t *testing.T) {
	set := func(peers ...peer) map[wgtypes.Key]peer {
		byKey := map[wgtypes.Key]peer{}
		for _, p := range peers {
			byKey[p.key] = p
		}
		return byKey
	}
	steady, p := must(testMesh(1).parsePeer(record(testMesh(2)))), must(testMesh(1).parsePeer(record(testMesh(3))))
	moved, renumbered := p, p
	moved.address = underlay(9)
	renumbered.podCIDR = netip.MustParsePrefix("10.192.9.0/24")

	if got := changes(set(steady, p), set(steady, p)); len(got) != 0 {
		t.Errorf("no change gave %+v", got)
	}
	type effect struct{ remove, endpoint, routes, keepalive bool }
	for name, test := range map[string]struct {
		from, to map[wgtypes.Key]peer
		want     effect
	}{
		"added":      {set(steady), set(steady, p), effect{endpoint: true, routes: true, keepalive: true}},
		"removed":    {set(steady, p), set(steady), effect{remove: true}},
		"moved":      {set(steady, p), set(steady, moved), effect{endpoint: true}},
		"renumbered": {set(steady, p), set(steady, renumbered), effect{routes: true}},
	} {
		got := changes(test.from, test.to)
		if len(got) != 1 || got[0].PublicKey != p.key {
			t.Fatalf("%s: got %+v, want a change to one peer", name, got)
		}
		c := got[0]
		if e := (effect{c.Remove, c.Endpoint != nil, c.ReplaceAllowedIPs, c.PersistentKeepaliveInterval != nil}); e != test.want {
			t.Errorf("%s: got %+v, want %+v", name, e, test.want)
		}
	}
}

func TestLargeMeshIsNotKeptAlive(t *testing.T) {
	for size, want := range map[int]bool{maxKeptAlive: true, maxKeptAlive + 1: false} {
		peers := map[wgtypes.Key]peer{}
		for i := range size {
			key := wgtypes.Key{byte(i), byte(i >> 8)}
			peers[key] = peer{key: key, address: underlay(2)}
		}
		if got := changes(nil, peers)[0].PersistentKeepaliveInterval != nil; got != want {
			t.Errorf("among %d peers, one is kept alive: %t, want %t", size, got, want)
		}
	}
}

func TestBadRecordCostsOnlyItsNode(t *testing.T) {
	own, good := record(testMesh(1)), record(testMesh(2))
	want := must(testMesh(1).parsePeer(good))
	for name, spoil := range map[string]func(*pb.Peer){
		"short key":           func(p *pb.Peer) { p.WireguardPublicKey = []byte{1} },
		"our key":             func(p *pb.Peer) { p.WireguardPublicKey = own.GetWireguardPublicKey() },
		"another's key":       func(p *pb.Peer) { p.WireguardPublicKey = good.GetWireguardPublicKey() },
		"no address":          func(p *pb.Peer) { p.Address = "" },
		"IPv6 address":        func(p *pb.Peer) { p.Address = "2001:db8::1" },
		"address in the mesh": func(p *pb.Peer) { p.Address = "10.192.2.1" },
		"no range":            func(p *pb.Peer) { p.PodCidr = "" },
		"foreign range":       func(p *pb.Peer) { p.PodCidr = "0.0.0.0/0" },
		"our range":           func(p *pb.Peer) { p.PodCidr = own.GetPodCidr() },
	} {
		bad := record(testMesh(3))
		spoil(bad)
		records := map[string]*pb.Peer{"node-1": own, "node-2": good, "node-3": bad}
		if got := testMesh(1).parsePeers(zap.NewNop(), records, wgtypes.Key(own.GetWireguardPublicKey())); len(got) != 1 || got[want.key] != want {
			t.Errorf("%s: the peers are %v, want only %v", name, got, want)
		}
	}
}

func TestLowerEpochIsRefused(t *testing.T) {
	w := &Directory{}
	current := &pb.WatchPeersResponse{Position: &pb.Position{Epoch: 2}, Changed: []*pb.Peer{record(testMesh(2))}}
	must(0, w.apply(map[string]*pb.Peer{}, current))
	err := w.apply(map[string]*pb.Peer{}, &pb.WatchPeersResponse{Position: &pb.Position{Epoch: 1}})
	if err == nil || len(w.Peers.Get()) != 1 {
		t.Errorf("got %v and the peers %v, want an error and no change", err, w.Peers.Get())
	}
}
