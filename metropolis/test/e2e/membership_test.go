package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// writeBound is the longest that a change of members may hold up writes.
const writeBound = 10 * time.Second

type membership struct {
	*cluster.Cluster
	nodes, members []string
	// tickets are the writes to the curators that were acknowledged.
	tickets []string
}

func TestMembership(t *testing.T) {
	m := &membership{Cluster: cluster.New(t), nodes: []string{"node-1", "node-2", "node-3"}}

	step(t, "three members start", m.up)
	step(t, "they shrink to one, losing the leader each time, and grow to three", m.shrinkAndGrow)
	step(t, "a healthy member cannot leave while another is down", m.refuseWhileDown)
	step(t, "of two removals that race, one is refused", m.raceRemovals)
	step(t, "the last member cannot leave", m.refuseLast)
	step(t, "a member whose peer port is unreachable holds up nothing", m.unreachablePeer)
	step(t, "they grow to three again, with a fourth node to spare", m.addSpare)
	step(t, "a join survives the leader's death", m.interruptJoin(killLeader))
	step(t, "a removal survives the leader's death", m.interruptRemoval(killLeader))
	step(t, "a join survives the joining node's death", m.interruptJoin(killSubject))
	step(t, "a removal survives the leaving node's death", m.interruptRemoval(killSubject))
	step(t, "a wiped member enrols again, and leaves no ghost", m.wipeMember)
	step(t, "no acknowledged write was lost", m.checkTickets)
}

func (m *membership) up(t *testing.T) {
	m.Up(t, "--controllers 3")
	m.members = m.nodes
	m.Metroctl(t, "node remove role kw", m.nodes...)
}

func (m *membership) settle(t *testing.T) cluster.Leaders {
	t.Helper()
	return m.AwaitMembers(t, m.members...)
}

func (m *membership) outsiders() []string { return without(m.nodes, m.members...) }

// write must not run beside itself.
func (m *membership) write() error {
	created, err := cluster.Get[pb.CreateTicketResponse](m.Cluster, "ticket create")
	if err == nil {
		m.tickets = append(m.tickets, created.GetTicket().GetId())
	}
	return err
}

func (m *membership) checkTickets(t *testing.T) {
	contains(t, m.Metroctl(t, "ticket list"), m.tickets...)
	t.Logf("all %d are there", len(m.tickets))
}

func (m *membership) shrinkAndGrow(t *testing.T) {
	var written []string
	configMaps := m.Kubernetes().CoreV1().ConfigMaps(metav1.NamespaceDefault)
	toKubernetes := cluster.StartLoad(t, func() error {
		// A write that etcd drops as its leader changes is never answered. To wait long for that one
		// would hide when the next could have succeeded.
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		created, err := configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}, metav1.CreateOptions{})
		if err == nil {
			written = append(written, created.Name)
		}
		return err
	})
	toCurators := cluster.StartLoad(t, m.write)

	for len(m.members) > 1 {
		leader := m.settle(t).Raft
		m.Metroctl(t, "node remove role cm,kc", leader)
		m.members = without(m.members, leader)
	}
	m.settle(t)
	controller := m.members[0]
	m.Metroctl(t, "node add role cm", m.outsiders()...)
	m.members = m.nodes
	m.settle(t)

	within(t, "the longest wait for a write to Kubernetes", toKubernetes.Finish(t).LongestGap, writeBound)
	within(t, "the longest wait for a write to the curators", toCurators.Finish(t).LongestGap, writeBound)
	contains(t, m.Kubectl(t, "get configmaps -o name"), written...)
	// The rest of the story is etcd's, and is quicker without Kubernetes.
	m.Metroctl(t, "node remove role kc", controller)
}

func (m *membership) refuseWhileDown(t *testing.T) {
	record := m.Record(t, "node-3")
	m.Metroctl(t, "local kill node-3")
	contains(t, m.Refusal(t, "node remove role cm node-1"), "would lose its quorum", "node-3")
	contains(t, m.Refusal(t, "node delete node-2 --yes"), "would lose its quorum", "node-3")
	must(t, m.write())

	m.Metroctl(t, "node remove role cm node-3")
	m.members = without(m.members, "node-3")
	m.Metroctl(t, "local start node-3")
	m.AwaitReturn(t, record)
	awaitErasedEtcd(t, m.Node(t, "node-3"))
	m.settle(t)
}

func (m *membership) raceRemovals(t *testing.T) {
	results := make([]error, len(m.members))
	var racers sync.WaitGroup
	for i, name := range m.members {
		// Each asks its own curator, so only etcd stands between them.
		address := m.Node(t, name).Address.String()
		racers.Go(func() { _, results[i] = m.TryMetroctl("node remove role cm --no-wait", name, "--endpoints", address) })
	}
	racers.Wait()
	winner := slices.Index(results, nil)
	if winner < 0 {
		t.Fatalf("both were refused: %v", errors.Join(results...))
	}
	contains(t, fmt.Sprint(results[1-winner]), "the last ConsensusMember")
	m.members = without(m.members, m.members[winner])
	m.settle(t)
	must(t, m.write())
}

func (m *membership) refuseLast(t *testing.T) {
	contains(t, m.Refusal(t, "node remove role cm", m.members[0]), "the last ConsensusMember")
	m.settle(t)
}

// stallJoin makes a member of a node that no peer can call. It stays a learner until undo.
func (m *membership) stallJoin(t *testing.T, name string) (undo func()) {
	node := m.Node(t, name)
	undo = node.Drop(t, fmt.Sprint("tcp dport ", ports.EtcdPeer))
	m.Metroctl(t, "node add role cm --no-wait", name)
	m.AwaitRecord(t, name, "be a learner", func(n *pb.Node) bool { return n.GetSeat().GetLearner() })
	node.Process(t, "etcd")
	return undo
}

func (m *membership) unreachablePeer(t *testing.T) {
	name := m.outsiders()[0]
	writes := cluster.StartLoad(t, m.write)
	undo := m.stallJoin(t, name)
	contains(t, m.Refusal(t, "node add role cm --timeout 5s", name), "timed out", "has not caught up")
	contains(t, m.Metroctl(t, "debug tree", m.members[0]), "its peer port is unreachable")
	m.Metroctl(t, "node remove role cm", name)
	m.settle(t)
	undo()
	tally := writes.Finish(t)
	must(t, errors.Join(tally.Failures...))
	within(t, "the longest wait for a write", tally.LongestGap, writeBound)
}

func (m *membership) addSpare(t *testing.T) {
	m.Metroctl(t, "node add role cm", m.outsiders()...)
	m.members = m.nodes
	m.Metroctl(t, "local add-node")
	m.Metroctl(t, "node approve node-4")
	m.nodes = append(slices.Clone(m.nodes), "node-4")
}

// A victim picks which to kill: the curators' leader, or the node that joins or leaves.
type victim func(leader, subject string) string

func killLeader(leader, _ string) string   { return leader }
func killSubject(_, subject string) string { return subject }

func (m *membership) interruptJoin(pick victim) func(*testing.T) {
	return func(t *testing.T) {
		leader, subject := m.settle(t).Curator, m.outsiders()[0]
		undo := m.stallJoin(t, subject)
		dead := m.Record(t, pick(leader, subject))
		m.Metroctl(t, "local kill", dead.GetName())
		must(t, m.write())

		if dead.GetName() != subject {
			undo()
			m.AwaitRecord(t, subject, "vote", func(n *pb.Node) bool { return n.GetSeat() != nil && !n.GetSeat().GetLearner() })
		}
		m.Metroctl(t, "local start", dead.GetName())
		m.AwaitReturn(t, dead)
		m.members = m.nodes
		m.settle(t)
	}
}

func (m *membership) interruptRemoval(pick victim) func(*testing.T) {
	return func(t *testing.T) {
		leader := m.settle(t).Curator
		subject := without(m.members, leader)[0]
		// A member stays until its controller has stopped, and a frozen apiserver makes
		// that take seconds.
		m.Metroctl(t, "node add role kc", subject)
		dead := m.Record(t, pick(leader, subject))
		m.Node(t, subject).Process(t, "kube-apiserver").Signal(t, unix.SIGSTOP)
		m.Metroctl(t, "node remove role cm,kc --no-wait", subject)
		if m.Record(t, subject).GetSeat() == nil {
			t.Fatal("the removal was over before it could be interrupted")
		}
		m.Metroctl(t, "local kill", dead.GetName())
		must(t, m.write())

		m.AwaitRecord(t, subject, "leave etcd", func(n *pb.Node) bool { return n.GetSeat() == nil })
		m.Metroctl(t, "local start", dead.GetName())
		m.AwaitReturn(t, dead)
		awaitErasedEtcd(t, m.Node(t, subject))
		m.members = without(m.members, subject)
		m.settle(t)
	}
}

func (m *membership) wipeMember(t *testing.T) {
	name := m.members[0]
	old := m.Record(t, name)
	m.Metroctl(t, "local wipe --yes", name)
	m.Node(t, name).AwaitConsole(t, "the name "+name+" belongs to node "+old.GetId())
	cluster.Equal(t, "the name's holder", m.Record(t, name).GetId(), old.GetId())

	m.Metroctl(t, "node delete --yes", name)
	fresh := m.AwaitRecord(t, name, "register anew", func(n *pb.Node) bool { return n.GetId() != old.GetId() })
	cluster.Equal(t, "its address", fresh.GetStatus().GetExternalAddress(), old.GetStatus().GetExternalAddress())
	m.Metroctl(t, "node approve", name)
	m.Metroctl(t, "node add role cm", name)
	m.settle(t)

	// With a ghost among them, etcd would have four members, and two would be no quorum.
	m.Metroctl(t, "local kill", m.members[1])
	must(t, m.write())
}
