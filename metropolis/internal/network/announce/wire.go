package announce

import (
	"bytes"
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"net"
	"net/netip"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/ports"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// maxDatagram holds the claims to some 8,000 addresses.
const maxDatagram = 65507

// A wire carries probes between the nodes in the list of peers, and no others. Each pair has a key of
// its own, which follows from their node keys.
type wire struct {
	socket *net.UDPConn
	self   string
	key    *ecdh.PrivateKey
	peers  map[string]*pb.Peer
	shared map[string][]byte // by the peer's public key

	// received is closed once failure is set.
	received chan []byte
	failure  error
}

func openWire(socket *net.UDPConn, self string, key *ecdh.PrivateKey) *wire {
	w := &wire{socket: socket, self: self, key: key, received: make(chan []byte)}
	go func() {
		defer close(w.received)
		for buffer := make([]byte, maxDatagram); ; {
			var n int
			if n, w.failure = socket.Read(buffer); w.failure != nil {
				return
			}
			w.received <- bytes.Clone(buffer[:n])
		}
	}()
	return w
}

func (w *wire) close() {
	_ = w.socket.Close()
	for range w.received {
	}
}

func (w *wire) setPeers(peers map[string]*pb.Peer) { w.peers, w.shared = peers, map[string][]byte{} }

// tag returns the HMAC of a datagram to or from a peer, or nil if there is no such peer.
func (w *wire) tag(peerID string, content []byte) []byte {
	raw := w.peers[peerID].GetWireguardPublicKey()
	key := w.shared[string(raw)]
	if key == nil {
		public, err := ecdh.X25519().NewPublicKey(raw)
		if err == nil {
			key, err = w.key.ECDH(public)
		}
		if err == nil {
			key, err = hkdf.Key(sha256.New, key, nil, "metropolis announce v1", sha256.Size)
		}
		if err != nil {
			return nil
		}
		w.shared[string(raw)] = key
	}
	mac := hmac.New(sha256.New, key)
	mac.Write(content)
	return mac.Sum(nil)
}

// seal returns nil for a probe that cannot be sent.
func (w *wire) seal(e envelope) []byte {
	content, err := proto.Marshal(e.probe)
	if tag := w.tag(e.to, content); err == nil && tag != nil {
		return append(content, tag...)
	}
	return nil
}

// send goes by the list of peers, and never by where a datagram claims to be from.
func (w *wire) send(envelopes ...envelope) {
	for _, e := range envelopes {
		if address, err := netip.ParseAddr(w.peers[e.to].GetAddress()); err == nil {
			// What is not sent is not answered, and counts as that.
			_, _ = w.socket.WriteToUDPAddrPort(w.seal(e), netip.AddrPortFrom(address, ports.Announce))
		}
	}
}

// open returns nil for a datagram that is not from another peer.
func (w *wire) open(datagram []byte) *storedv1.Probe {
	var probe storedv1.Probe
	end := len(datagram) - sha256.Size
	if end < 0 || proto.Unmarshal(datagram[:end], &probe) != nil || probe.GetFrom() == w.self || !hmac.Equal(w.tag(probe.GetFrom(), datagram[:end]), datagram[end:]) {
		return nil
	}
	return &probe
}
