package daytwo

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"metropolis.local/metropolis/internal/control/backup"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// recoverStory has three members, and node-4, which is a worker and no more.
type recoverStory struct {
	*cluster.Cluster
	// absent is a user who misses the first recovery.
	absent  *cluster.Cluster
	pod     cluster.Pod
	written []string
}

func TestRecover(t *testing.T) {
	s := &recoverStory{Cluster: cluster.New(t), absent: cluster.New(t)}
	step(t, "three members and a worker", s.start)
	step(t, "a cluster with a quorum is not recovered", func(t *testing.T) {
		contains(t, s.Refusal(t, "cluster recover --yes node-1"), "has a quorum")
		contains(t, s.rebuildDirectly(t, "node-1").Error(), "node-1 is in a quorum")
		// Without its leader, the rest would have no quorum for a moment.
		cutOff := "node-3"
		if s.AwaitMembers(t, "node-1", "node-2", "node-3").Raft == cutOff {
			cutOff = "node-2"
		}
		defer s.Node(t, cutOff).Drop(t, fmt.Sprint("tcp dport ", ports.EtcdPeer), fmt.Sprint("tcp sport ", ports.EtcdPeer))()
		contains(t, s.rebuildDirectly(t, cutOff).Error(), "is in a quorum")
	})
	step(t, "two members are lost, and the third recovers", s.loseTwo)
	step(t, "the two return together, and no one follows them", s.returnTogether)
	step(t, "they stop on meeting the new epoch", s.meetNewEpoch)
	step(t, "they become members again", func(t *testing.T) {
		s.Runbook(t, "recover.md", "Add members", nil)
		s.AwaitMembers(t, "node-1", "node-2", "node-3")
	})
	step(t, "two of three databases are damaged, and the third recovers", s.damageTwo)
	step(t, "the only member's membership file is damaged", s.damageMembership)
	step(t, "a deleted worker's watch ends", s.deleteWorker)
}

func (s *recoverStory) start(t *testing.T) {
	s.Up(t, "--nodes 1")
	for range 3 {
		s.Metroctl(t, "local add-node")
	}
	s.Metroctl(t, "node approve --all")
	s.Metroctl(t, "node add role cm --no-wait node-2 node-3")
	s.Metroctl(t, "node add role kc --no-wait node-2")
	s.Metroctl(t, "node add role kw node-4")
	s.AwaitMembers(t, "node-1", "node-2", "node-3")
	s.pod = s.RunPod(t, "steady", "node-4")
	s.absent.Metroctl(t, "context import", cluster.File(t, "context", s.Metroctl(t, "context export")))
}

// rebuildDirectly calls a node as a program would, with none of metroctl's checks, and returns its refusal.
func (s *recoverStory) rebuildDirectly(t *testing.T, name string) error {
	conn, err := rpc.Dial(ports.On(s.Node(t, name).Address.String(), ports.Management), s.Owner(t).ClientTLS(identity.AnyNodeName))
	must(t, err)
	defer conn.Close()
	stream, err := pb.NewNodeRebuildClient(conn).Rebuild(t.Context())
	must(t, err)
	must(t, stream.Send(&pb.RebuildRequest{Step: &pb.RebuildRequest_Begin_{Begin: &pb.RebuildRequest_Begin{}}}))
	if _, err = stream.Recv(); err == nil {
		t.Fatalf("%s is ready to rebuild", name)
	}
	return err
}

// write returns once node-1 has stored a write. The others could acknowledge it without node-1, but
// its apiserver reads only what its own member has.
func (s *recoverStory) write(t *testing.T) {
	name := fmt.Sprint("write-", len(s.written))
	s.Kubectl(t, "create configmap", name)
	s.Kubectl(t, "get configmap", name, "--server", "https://"+s.Node(t, "node-1").Address.String()+":6443")
	s.written = append(s.written, name)
}

func (s *recoverStory) checkNothingLost(t *testing.T) {
	s.AwaitMembers(t, "node-1")
	cluster.Equal(t, "the worker's pod", s.AwaitPod(t, "name=steady"), s.pod)
	s.Kubectl(t, "get configmap", s.written...)
}

func (s *recoverStory) loseTwo(t *testing.T) {
	s.write(t)
	s.Metroctl(t, "local kill node-2 node-3")
	contains(t, s.Refusal(t, "cluster recover node-1"), "are lost", "node-2, at", "node-3, at", "only if they are off", "nothing was changed")
	s.Runbook(t, "recover.md", "The quorum is lost", nil)
	contains(t, s.Metroctl(t, "cluster recover node-1"), "nothing to recover")
	s.checkNothingLost(t)
	s.AwaitRecord(t, "node-4", "follow", func(n *pb.Node) bool { return n.GetHealth() == pb.Health_HEALTH_HEALTHY })
	s.AwaitService(t, "node-4", "curatorproxy", "drop the lost members", func(proxy *pb.ServiceStatus) bool {
		return cluster.Contains(proxy.GetNote(), "node-1") == nil && cluster.Contains(proxy.GetNote(), "node-2") != nil
	})
}

// returnTogether cuts off the new member, or else the two would stop before they had a quorum.
func (s *recoverStory) returnTogether(t *testing.T) {
	s.Metroctl(t, "local isolate node-1")
	s.Metroctl(t, "local start --no-wait node-2 node-3")
	worker := s.absent.AwaitRecord(t, "node-4", "be missed by the old members", func(n *pb.Node) bool {
		return n.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT
	})
	if worker.GetHeartbeatAge() != nil {
		t.Fatalf("the old members have heard from the worker: %v", worker)
	}
	s.absent.Metroctl(t, "node label --no-wait node-3 written=on-the-old-members")
	old := fmt.Sprint(s.Node(t, "node-2").Address, ",", s.Node(t, "node-3").Address)
	cluster.Eventually(t, "metroctl to refuse them", func() error {
		return cluster.Contains(s.Refusal(t, "node list --timeout 1s --endpoints", old), "is from before the cluster was restored or recovered")
	})
}

func (s *recoverStory) meetNewEpoch(t *testing.T) {
	s.Metroctl(t, "local heal node-1")
	s.awaitRolesDropped(t)
	for _, name := range []string{"node-2", "node-3"} {
		cluster.Eventually(t, name+" to say why", func() error {
			return cluster.Contains(s.Metroctl(t, "node logs", name, "roleserver"), "the cluster was restored or recovered")
		})
	}
	awaitReplaced(t, s.Cluster, "node-2", "on-the-old-members")
	awaitReplaced(t, s.Cluster, "node-1", s.written[0])
	s.absent.AwaitMembers(t, "node-1")
	s.checkNothingLost(t)
}

// awaitReplaced fetches the snapshot of what a node's etcd held before a new epoch, and finds a write in it.
func awaitReplaced(t *testing.T, c *cluster.Cluster, node, write string) {
	t.Helper()
	var id string
	cluster.Eventually(t, node+" to keep its replaced data", func() error {
		list := c.Metroctl(t, "cluster snapshots", node)
		id = regexp.MustCompile(`replaced-[0-9]+`).FindString(list)
		return cluster.Contains(list, "replaced-")
	})
	file := c.Path(node + "-replaced.backup")
	c.Metroctl(t, "cluster snapshots fetch --yes", file, node, id)
	keys, err := filepath.Glob(c.Path("metroctl/recovery-keys/*.key"))
	must(t, err)
	text, err := os.ReadFile(keys[0])
	must(t, err)
	key, err := backup.ReadKey(bytes.NewReader(text))
	must(t, err)
	sealed, err := os.ReadFile(file)
	must(t, err)
	var database bytes.Buffer
	_, err = backup.Read(bytes.NewReader(sealed), backup.Keys{key}, &database)
	must(t, err)
	cluster.Equal(t, "whether the snapshot holds "+write, bytes.Contains(database.Bytes(), []byte(write)), true)
	cluster.Eventually(t, "the data to go", func() error {
		if left, err := filepath.Glob(c.Node(t, node).Disk("/state/etcd.replaced")); left != nil || err != nil {
			return fmt.Errorf("it holds %v, %w", left, err)
		}
		return nil
	})
}

func (s *recoverStory) awaitRolesDropped(t *testing.T) {
	for _, name := range []string{"node-2", "node-3"} {
		node := s.Node(t, name)
		cluster.Eventually(t, name+" to stop its control roles and erase its data", func() error {
			running, err := node.Processes()
			if slices.ContainsFunc(running, func(p cluster.Process) bool { return p.Program == "etcd" || p.Program == "kube-apiserver" }) {
				return fmt.Errorf("it runs %v", running)
			}
			if left, _ := filepath.Glob(node.Disk("/state/etcd/*")); left != nil {
				return errors.Join(err, fmt.Errorf("it holds %v", left))
			}
			return err
		})
	}
}

// scribble overwrites the start of the one file of a stopped node that a pattern matches.
func (s *recoverStory) scribble(t *testing.T, node, pattern string) {
	paths, err := filepath.Glob(s.Node(t, node).Disk(pattern))
	must(t, err)
	cluster.Equal(t, "files like "+pattern, len(paths), 1)
	file, err := os.OpenFile(paths[0], os.O_WRONLY, 0)
	must(t, err)
	_, err = file.Write(slices.Repeat([]byte("damage"), 1<<14))
	must(t, errors.Join(err, file.Close()))
}

func (s *recoverStory) damageTwo(t *testing.T) {
	s.write(t)
	s.Metroctl(t, "local kill node-2 node-3")
	s.scribble(t, "node-2", "/state/etcd/*/member/snap/db")
	s.scribble(t, "node-3", "/state/etcd/*/member/snap/db")
	s.Metroctl(t, "local start --no-wait node-2 node-3")
	for _, name := range []string{"node-2", "node-3"} {
		s.Node(t, name).AwaitConsole(t, "etcd's data is damaged")
	}
	contains(t, s.Refusal(t, "cluster recover --yes node-2"), "STILL RUNS", "nothing was changed")
	s.Runbook(t, "recover.md", "The quorum is lost", nil)
	s.awaitRolesDropped(t)
	s.checkNothingLost(t)
}

func (s *recoverStory) damageMembership(t *testing.T) {
	s.write(t)
	s.Metroctl(t, "local kill node-1")
	s.scribble(t, "node-1", "/state/membership")
	s.Metroctl(t, "local start --no-wait node-1")
	s.Runbook(t, "recover.md", "The only member does not start", nil)
	s.checkNothingLost(t)
}

// deleteWorker watches with a copy of the worker's credentials, as whoever has taken the machine would.
func (s *recoverStory) deleteWorker(t *testing.T) {
	pairs, err := filepath.Glob(s.Node(t, "node-4").Path("/run/metropolis/worker/credentials/worker-agent*.pem"))
	must(t, err)
	cluster.Equal(t, "the agent's credentials", len(pairs), 1)
	pair, err := os.ReadFile(pairs[0])
	must(t, err)
	stolen := cluster.File(t, "stolen.pem", string(pair))
	watch := openStream(t, s.Cluster, fmt.Sprintf("get namespaces --watch --kubeconfig /dev/null --insecure-skip-tls-verify "+
		"--server https://%s:6443 --client-certificate %s --client-key %[2]s", s.Node(t, "node-1").Address, stolen))
	s.Kubectl(t, "delete pod steady --now")
	s.Metroctl(t, "node delete --yes node-4")
	s.Kubectl(t, "create namespace afterwards")
	watch.endsWithout(t, "afterwards")
}

// TestRecoverFromTheFreshest has four members, so that two can answer and still have no quorum.
func TestRecoverFromTheFreshest(t *testing.T) {
	c := cluster.New(t)
	c.Up(t, "")
	c.Metroctl(t, "node remove role kc,kw node-1")
	for range 3 {
		c.Metroctl(t, "local add-node")
	}
	c.Metroctl(t, "node approve --all")
	c.Metroctl(t, "node add role cm node-2 node-3 node-4")

	c.Metroctl(t, "local stop node-2")
	c.Metroctl(t, "node label node-1 acknowledged=yes") // Each of the other three must have stored it.
	c.Metroctl(t, "local kill node-1 node-3 node-4")
	c.Metroctl(t, "local start --no-wait node-2 node-4")
	cluster.Eventually(t, "health to advise the freshest", func() error {
		report, _ := c.TryMetroctl("cluster health") // It fails, for want of a quorum.
		return cluster.Contains(report, "has only node-2, node-4", "`metroctl cluster recover node-4`", "the log of node-1, node-3 may go further")
	})
	contains(t, c.Refusal(t, "cluster recover --yes node-2"), "nothing was changed", "`metroctl cluster recover node-4`", "--give-up node-4")
	c.Metroctl(t, "cluster recover --yes node-4")
	cluster.Equal(t, "the label", c.Record(t, "node-1").GetLabels()["acknowledged"], "yes")
}
