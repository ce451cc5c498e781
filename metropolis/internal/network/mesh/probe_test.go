package mesh

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"metropolis.local/metropolis/internal/ports"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestProbe(t *testing.T) {
	c := newCluster(t, 1500) // Its underlay drops ICMP.
	nodes := c.boot(4)
	const drop = "table ip fault { chain in { type filter hook input priority 0; udp dport %d %s drop; }; }"
	nodes[2].nft(fmt.Sprintf(drop, ports.WireGuard, "ip length > 1400"))
	nodes[3].nft(fmt.Sprintf(drop, ports.WireGuard, ""))
	stranger := c.addNode(5)

	var others []netip.Prefix
	for i := 2; i <= 5; i++ {
		others = append(others, testMesh(i).PodCIDR)
	}
	var got []pb.Reach
	var err error
	nodes[0].do(func() { got, err = Probe(t.Context(), testMesh(1).PodCIDR, others) })
	want := []pb.Reach{pb.Reach_REACH_EVERYTHING, pb.Reach_REACH_SMALL_PACKETS, pb.Reach_REACH_NOTHING, pb.Reach_REACH_NOTHING}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}

	stranger.do(func() { got, err = Probe(t.Context(), testMesh(5).PodCIDR, others[:1]) })
	if err == nil {
		t.Errorf("a node outside the mesh got %v", got)
	}
	c.wantNoLeaks()
}
