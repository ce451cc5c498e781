package mesh

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// probeTime outlasts the 5 s after which WireGuard repeats a handshake that was lost.
	probeTime     = 6 * time.Second
	probeInterval = 250 * time.Millisecond
	// echoHeaders is what IPv4 and ICMP add to the data of an echo.
	echoHeaders = ipv4.HeaderLen + 8
)

// Probe finds out what crosses the mesh between the node that has the range own and the nodes that
// have the others. It sends each one's Gateway an empty echo request and one that fills the link's
// MTU, until the large one is answered. The kernel answers, and the underlay sees only WireGuard.
func Probe(ctx context.Context, own netip.Prefix, others []netip.Prefix) ([]pb.Reach, error) {
	link, err := net.InterfaceByName(linkName)
	if err != nil {
		return nil, errors.New("it has no link to the pod network")
	}
	conn, err := icmp.ListenPacket("ip4:icmp", Gateway(own).String())
	if err != nil {
		return nil, fmt.Errorf("opening a socket on %s: %w", linkName, err)
	}
	defer conn.Close()

	// A raw socket gets every reply, so the ID tells this probe's from another's.
	p := prober{conn: conn, id: rand.N(1 << 16), full: make([]byte, link.MTU-echoHeaders)}
	for _, other := range others {
		p.gateways, p.reaches = append(p.gateways, Gateway(other)), append(p.reaches, pb.Reach_REACH_NOTHING)
	}
	for round := 0; round < int(probeTime/probeInterval) && !p.done(); round++ {
		if err := errors.Join(ctx.Err(), p.send(), p.receive()); err != nil {
			return nil, err
		}
	}
	return p.reaches, nil
}

type prober struct {
	conn *icmp.PacketConn
	id   int
	full []byte
	// An echo's sequence number is an index into these.
	gateways []netip.Addr
	reaches  []pb.Reach
}

func (p *prober) done() bool {
	return !slices.ContainsFunc(p.reaches, func(r pb.Reach) bool { return r != pb.Reach_REACH_EVERYTHING })
}

func (p *prober) send() error {
	for i, gateway := range p.gateways {
		if p.reaches[i] == pb.Reach_REACH_EVERYTHING {
			continue
		}
		for _, data := range [][]byte{nil, p.full} {
			packet, err := (&icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: p.id, Seq: i, Data: data}}).Marshal(nil)
			if err != nil {
				return err
			}
			// WireGuard refuses a packet for a range that no peer owns. That is one more way to get no reply.
			_, _ = p.conn.WriteTo(packet, &net.IPAddr{IP: gateway.AsSlice()})
		}
	}
	return nil
}

// receive takes in replies for probeInterval, or until none is missing.
func (p *prober) receive() error {
	if err := p.conn.SetReadDeadline(time.Now().Add(probeInterval)); err != nil {
		return err
	}
	for buffer := make([]byte, echoHeaders+len(p.full)); !p.done(); {
		n, from, err := p.conn.ReadFrom(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		} else if err != nil {
			return err
		}
		message, err := icmp.ParseMessage(ipv4.ICMPTypeEchoReply.Protocol(), buffer[:n])
		if err != nil || message.Type != ipv4.ICMPTypeEchoReply {
			continue
		}
		echo, ok := message.Body.(*icmp.Echo)
		if !ok || echo.ID != p.id || echo.Seq >= len(p.gateways) || from.String() != p.gateways[echo.Seq].String() {
			continue
		}
		reach := pb.Reach_REACH_SMALL_PACKETS
		if len(echo.Data) == len(p.full) {
			reach = pb.Reach_REACH_EVERYTHING
		}
		p.reaches[echo.Seq] = max(p.reaches[echo.Seq], reach)
	}
	return nil
}
