package e2e

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// leaveBound is how soon a balancer leaves a backend that has gone silent.
const leaveBound = 5 * time.Second

// balancers is three controllers, and node-4, which is the only worker.
type balancers struct {
	*cluster.Cluster
	controllers []string
	doors       []door
}

func TestBalancers(t *testing.T) {
	b := &balancers{Cluster: cluster.New(t), controllers: []string{"node-1", "node-2", "node-3"}}

	step(t, "three controllers serve one worker", b.up)
	step(t, "a killed apiserver fails no new connection", b.killAPIServer)
	step(t, "a frozen apiserver is left", b.silence(freezeAPIServer))
	step(t, "an apiserver whose packets are dropped is left", b.silence(dropAPIServerPackets))
	step(t, "an apiserver cut off from etcd is left", b.silence(cutOffFromEtcd))
	step(t, "a controller that loses its role hands over at once", b.handOver)
	step(t, "the controller-manager and scheduler survive a crash", b.crashLeaseHolders)
	step(t, "the floating address lapses on a frozen node before it moves", b.freezeAddressHolder)
	step(t, "a backend that changes its address is followed", b.readdressBackend)
	step(t, "all return without the node that they joined through", b.destroyFirst)
}

func (b *balancers) up(t *testing.T) {
	b.Up(t, "--nodes 4 --controllers 3")
	b.Metroctl(t, "node remove role kw", b.controllers...)
	worker := b.Node(t, "node-4")
	// A new worker's components are still starting programs of their own, such as nft.
	running, err := worker.Processes()
	must(t, err)
	for _, p := range running {
		if slices.Contains(controlPlane(), p.Program) {
			t.Errorf("the worker runs %s", p.Program)
		}
	}
	b.doors = []door{
		{"the worker", worker.Init(), ports.On("127.0.0.1", ports.APIProxy)},
		{"a pod", b.RunPod(t, "client", "node-4").Process, kubernetesService},
	}
}

func (b *balancers) killAPIServer(t *testing.T) {
	const victim = "node-2"
	held, apiserver := b.hold(t), b.Node(t, victim).Process(t, "kube-apiserver")
	began := time.Now()
	apiserver.Signal(t, unix.SIGKILL)
	b.sample(t)
	within(t, "leaving a killed apiserver", awaitEnd(t, held, victim).Sub(began), leaveBound)
	cluster.Eventually(t, "it to restart and be used again", func() error {
		if !slices.Contains(b.sample(t), victim) {
			return errors.New("no connection reaches it")
		}
		return nil
	})
}

// A fault silences a controller's apiserver until undo.
type fault func(*testing.T, cluster.Node) (undo func())

func freezeAPIServer(t *testing.T, node cluster.Node) func() {
	apiserver := node.Process(t, "kube-apiserver")
	apiserver.Signal(t, unix.SIGSTOP)
	return func() { apiserver.Signal(t, unix.SIGCONT) }
}

func dropAPIServerPackets(t *testing.T, node cluster.Node) func() {
	return node.Drop(t, fmt.Sprint("tcp dport ", ports.APIServer))
}

func cutOffFromEtcd(t *testing.T, node cluster.Node) func() {
	return node.Drop(t, fmt.Sprint("tcp dport ", ports.EtcdPeer), fmt.Sprint("tcp sport ", ports.EtcdPeer))
}

func (b *balancers) silence(inflict fault) func(*testing.T) {
	return func(t *testing.T) {
		// During an election all backends fail together, and the balancer rightly waits.
		leader := b.AwaitMembers(t, b.controllers...).Raft
		victim := b.Node(t, without(b.controllers, leader)[0])
		kube := b.KubernetesAt(b.Node(t, leader).Address)
		before := readySince(t, kube, "node-4")

		held := b.hold(t)
		began := time.Now()
		undo := inflict(t, victim)
		left := b.awaitLeaving(t, held, victim.Name)
		within(t, "leaving it", left.Sub(began), leaveBound)

		// A worker goes NotReady when its kubelet cannot renew this lease.
		cluster.Eventually(t, "the kubelet to renew its lease", func() error {
			lease, err := kube.CoordinationV1().Leases("kube-node-lease").Get(t.Context(), "node-4", metav1.GetOptions{})
			if err == nil && lease.Spec.RenewTime.Time.Before(began) {
				return fmt.Errorf("it last did at %s", lease.Spec.RenewTime)
			}
			return err
		})
		cluster.Equal(t, "when the worker became Ready", readySince(t, kube, "node-4"), before)
		undo()
	}
}

func readySince(t *testing.T, kube kubernetes.Interface, name string) time.Time {
	t.Helper()
	node, err := kube.CoreV1().Nodes().Get(t.Context(), name, metav1.GetOptions{})
	must(t, err)
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue {
			return c.LastTransitionTime.UTC()
		}
	}
	t.Fatalf("%s is not Ready: %v", name, node.Status.Conditions)
	return time.Time{}
}

// readdressBackend moves a running controller, whose old connections then lead nowhere.
func (b *balancers) readdressBackend(t *testing.T) {
	held, node := b.hold(t), b.Node(t, "node-1")
	began := time.Now()
	node.Readdress(t, node.SpareAddress())
	within(t, "closing its connections", awaitEnd(t, held, node.Name).Sub(began), leaveBound)
	b.hold(t)
	b.AwaitMembers(t, b.controllers...)
	contains(t, b.Metroctl(t, "node logs node-4 roleserver.worker.apiproxy"), ports.On(node.SpareAddress().String(), ports.APIServer))
}

func (b *balancers) destroyFirst(t *testing.T) {
	rest := []string{"node-4", "node-3", "node-2"}
	b.Metroctl(t, "local kill node-1")
	b.Metroctl(t, "node delete node-1 --yes")
	records := recordsOf(t, b.Cluster, rest)
	b.Metroctl(t, "local kill", rest...)
	b.Metroctl(t, "local start", rest...)
	b.AwaitReturn(t, records...)
	b.AwaitMembers(t, "node-2", "node-3")
	b.AwaitPod(t, "name=client")
	contains(t, b.Metroctl(t, "kubectl logs client"), "serving HTTP")
}

func recordsOf(t *testing.T, c *cluster.Cluster, names []string) (records []*pb.Node) {
	t.Helper()
	for _, name := range names {
		records = append(records, c.Record(t, name))
	}
	return records
}
