package mesh

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const nodeProgram = "podnet-test-node"

func TestMain(m *testing.M) {
	if os.Args[0] == nodeProgram {
		runNode(must(strconv.Atoi(os.Args[1])), netip.MustParseAddr(os.Args[2]), os.Args[3])
		must(0, goleak.Find())
		return
	}
	goleak.VerifyTestMain(m)
}

func underlay(i int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(i)}) }

func testMesh(i int) *Mesh {
	return &Mesh{
		NodeID:      fmt.Sprint("node-", i),
		NodeKey:     must(ecdsa.ParseRawPrivateKey(elliptic.P256(), bytes.Repeat([]byte{byte(i)}, 32))),
		Address:     underlay(i),
		PodCIDR:     netip.MustParsePrefix(fmt.Sprintf("10.192.%d.0/24", i)),
		ClusterCIDR: netip.MustParsePrefix("10.192.0.0/11"),
	}
}

func record(m *Mesh) *pb.Peer {
	return &pb.Peer{
		NodeId:             m.NodeID,
		Address:            m.Address.String(),
		PodCidr:            m.PodCIDR.String(),
		WireguardPublicKey: must(PublicKey(m.NodeKey)),
	}
}

// runNode runs a Mesh, which needs a whole process in its namespace, until
// standard input ends. It prints the supervisor tree whenever that changes.
func runNode(i int, address netip.Addr, socket string) {
	conn := must(grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer func() { _ = conn.Close() }()
	m := testMesh(i)
	directory := &Directory{Curator: pb.NewCuratorClient(conn), File: fmt.Sprint(socket, ".peers-", i)}
	m.Address, m.Peers = address, &directory.Peers

	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
	}()
	tree := supervisor.New(logtree.New())
	go func() {
		for last := ""; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
			line := ""
			for _, s := range tree.Snapshot() {
				line += fmt.Sprintf("[%s restarts: %d; %s; %v]", s.Path, s.Restarts, s.Note, s.LastError)
			}
			if line != last {
				fmt.Println(line)
			}
			last = line
		}
	}()
	must(0, tree.Run(ctx, func(ctx context.Context) error {
		supervisor.Start(ctx, "peers", directory.Run)
		return m.Run(ctx)
	}))
}

// curator serves a list of peers, and is away while the list is nil.
type curator struct {
	pb.UnimplementedCuratorServer
	peers event.Value[[]*pb.Peer]
}

func (c *curator) WatchPeers(_ *pb.WatchPeersRequest, stream grpc.ServerStreamingServer[pb.WatchPeersResponse]) error {
	sent := map[string]bool{}
	for peers := range c.peers.Watch(stream.Context()) {
		if peers == nil {
			return status.Error(codes.Unavailable, "away")
		}
		update, present := &pb.WatchPeersResponse{Changed: peers}, map[string]bool{}
		for _, p := range peers {
			present[p.GetNodeId()] = true
			delete(sent, p.GetNodeId())
		}
		for id := range sent {
			update.Removed = append(update.Removed, id)
		}
		if err := stream.Send(update); err != nil {
			return err
		}
		sent = present
	}
	return nil
}

// cluster is nodes on a bridge. The bridge's host is their default router, and
// stands for the world outside.
type cluster struct {
	t       *testing.T
	mtu     int
	outside *host
	curator curator
	socket  string
}

func newCluster(t *testing.T, mtu int) *cluster {
	c := &cluster{t: t, mtu: mtu, outside: newHost(t, underlay(254)), socket: filepath.Join(t.TempDir(), "s")}
	c.outside.do(func() {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = "bridge", mtu
		attrs.HardwareAddr = net.HardwareAddr{2, 0, 0, 0, 0, 1} // Or it changes as ports join.
		bridge := &netlink.Bridge{LinkAttrs: attrs}
		must(0, netlink.LinkAdd(bridge))
		must(0, netlink.AddrAdd(bridge, linkAddress(c.outside.address, 24)))
		must(0, netlink.LinkSetUp(bridge))
	})
	c.outside.nft(`table bridge spy {
		counter leaks {}
		chain in {
			type filter hook prerouting priority 0
			ip saddr 10.192.0.0/11 counter name leaks
			ip daddr 10.192.0.0/11 counter name leaks
			ip frag-off & 0x3fff != 0 drop
			ip protocol icmp drop
		}
	}`)
	c.outside.serve()

	server := grpc.NewServer(grpc.WaitForHandlers(true))
	pb.RegisterCuratorServer(server, &c.curator)
	l := must(net.Listen("unix", c.socket))
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return c
}

func (c *cluster) wantNoLeaks() {
	c.t.Helper()
	if counter := c.outside.nft("list counter bridge spy leaks"); !strings.Contains(counter, "packets 0 ") {
		c.t.Errorf("pod addresses were seen on the underlay:\n%s", counter)
	}
}

// publish makes nodes the curator's list. With none, the curator is away.
func (c *cluster) publish(nodes ...*node) {
	var peers []*pb.Peer
	for _, n := range nodes {
		m := testMesh(n.index)
		m.Address = n.address
		peers = append(peers, record(m))
	}
	c.curator.peers.Set(peers)
}

type node struct {
	*host
	cluster *cluster
	index   int
	gateway netip.Addr
	tree    event.Value[string] // all that the node's process has printed
	stop    func()
}

// addNode plugs in a node, and does not start it.
func (c *cluster) addNode(i int) *node {
	n := &node{host: newHost(c.t, underlay(i)), cluster: c, index: i, gateway: Gateway(testMesh(i).PodCIDR)}
	c.outside.do(func() {
		must(0, netlink.LinkSetMaster(addVeth(n.host, c.mtu), must(netlink.LinkByName("bridge"))))
	})
	n.configure(24, c.outside.address)
	n.serve()
	return n
}

// boot starts count nodes that know of each other.
func (c *cluster) boot(count int) (nodes []*node) {
	for i := range count {
		nodes = append(nodes, c.addNode(i+1))
	}
	c.publish(nodes...)
	for _, n := range nodes {
		n.start()
		n.awaitPeers(count - 1)
	}
	return nodes
}

func (n *node) Write(p []byte) (int, error) {
	n.tree.Update(func(text string) string { return text + string(p) })
	return len(p), nil
}

func (n *node) start() {
	n.tree.Set("")
	cmd := &exec.Cmd{
		Path:   "/proc/self/exe",
		Args:   []string{nodeProgram, strconv.Itoa(n.index), n.address.String(), n.cluster.socket},
		Stdout: n,
		Stderr: n,
	}
	stdin := must(cmd.StdinPipe())
	n.do(func() { must(0, cmd.Start()) })
	n.stop = sync.OnceFunc(func() {
		_ = stdin.Close()
		if err := cmd.Wait(); err != nil || n.t.Failed() {
			n.t.Errorf("node %d ended with %v:\n%s", n.index, err, n.tree.Get())
		}
	})
	n.t.Cleanup(n.stop)
}

// await waits until the node's latest tree contains part.
func (n *node) await(part string) {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.t.Context(), hung)
	defer cancel()
	if _, err := n.tree.Await(ctx, func(text string) bool {
		text = strings.TrimSpace(text)
		return strings.Contains(text[strings.LastIndex(text, "\n")+1:], part)
	}); err != nil {
		n.t.Fatalf("node %d never showed %q", n.index, part)
	}
}

func (n *node) awaitPeers(count int) {
	n.t.Helper()
	n.await(fmt.Sprintf("peers: %d;", count))
}

// addPod attaches a pod as the ptp plugin does.
func (n *node) addPod() *host {
	pod := newHost(n.t, n.gateway.Next())
	n.do(func() {
		veth := addVeth(pod, must(MTU(n.address)))
		must(0, netlink.AddrAdd(veth, linkAddress(n.gateway, 32)))
		route := &netlink.Route{LinkIndex: veth.Attrs().Index, Dst: linkAddress(pod.address, 32).IPNet, Scope: netlink.SCOPE_HOST}
		must(0, netlink.RouteAdd(route))
	})
	pod.configure(32, n.gateway)
	pod.serve()
	return pod
}
