package e2e

import (
	"errors"
	"fmt"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// outage is three members, of which node-1 is the controller, and the other two run a pod each.
type outage struct {
	*cluster.Cluster
	nodes []string
}

func TestOutages(t *testing.T) {
	o := &outage{Cluster: cluster.New(t), nodes: []string{"node-1", "node-2", "node-3"}}

	step(t, "three members start", o.up)
	step(t, "all die at once, and return last first", o.restartAll("kill", "node-3", "node-2", "node-1"))
	step(t, "all are shut down, and return in another order", o.restartAll("stop", "node-1", "node-3", "node-2"))
	step(t, "a member heals alone at a new address", o.moveOne)
	step(t, "when all have moved, one command reunites them", o.moveAll)
}

func (o *outage) up(t *testing.T) {
	o.Up(t, "--nodes 3")
	o.Metroctl(t, "node remove role kw node-1")
	o.Metroctl(t, "node add role cm node-2 node-3")
	o.RunPod(t, "left", "node-2")
	o.RunPod(t, "right", "node-3")
	o.awaitWhole(t)
}

// awaitWhole waits for all three to vote, for the pods to reach each other, and for the apiserver to
// reach their kubelets.
func (o *outage) awaitWhole(t *testing.T) {
	t.Helper()
	o.AwaitMembers(t, o.nodes...)
	left, right := o.AwaitPod(t, "name=left"), o.AwaitPod(t, "name=right")
	cluster.Eventually(t, "pod traffic and logs", func() error {
		_, leftErr := o.TryKubectl("logs left")
		_, rightErr := o.TryKubectl("logs right")
		return errors.Join(leftErr, rightErr, left.Reach(right.Process), right.Reach(left.Process))
	})
}

func (o *outage) restartAll(verb string, order ...string) func(*testing.T) {
	return func(t *testing.T) {
		records := recordsOf(t, o.Cluster, o.nodes)
		mark := "before-" + verb
		o.Kubectl(t, "create configmap", mark)
		o.Metroctl(t, "node label node-1", "mark="+mark)
		o.Metroctl(t, "local "+verb, o.nodes...)

		// One member is no quorum, but still answers for itself.
		o.Metroctl(t, "local start", order[0])
		contains(t, o.Metroctl(t, "node describe", order[0]), "UNKNOWN", "ConsensusMember")
		contains(t, o.Metroctl(t, "debug tree", order[0]), "roleserver.consensus")
		contains(t, o.Refusal(t, "cluster status"), "etcd has no quorum: it needs 2 of its 3 members", "bring back")

		o.Metroctl(t, "local start", order[1:]...)
		o.AwaitReturn(t, records...)
		o.awaitWhole(t)
		o.Kubectl(t, "get configmap", mark)
		cluster.Equal(t, "the label", o.Record(t, "node-1").GetLabels()["mark"], mark)
	}
}

// move starts a stopped node at an address that it has never had, and returns that.
func (o *outage) move(t *testing.T, name string) string {
	address := o.Node(t, name).SpareAddress().String()
	o.Metroctl(t, "local start", name, "--address", address)
	return address
}

func (o *outage) moveOne(t *testing.T) {
	o.Metroctl(t, "local kill node-2")
	address := o.move(t, "node-2")
	o.AwaitRecord(t, "node-2", "report from "+address, func(n *pb.Node) bool { return n.GetStatus().GetExternalAddress() == address })
	o.awaitWhole(t)
}

func (o *outage) moveAll(t *testing.T) {
	records := recordsOf(t, o.Cluster, o.nodes)
	o.Metroctl(t, "local kill", o.nodes...)
	var addresses, want []string
	for _, name := range o.nodes {
		address := o.move(t, name)
		addresses, want = append(addresses, address), append(want, fmt.Sprintf("%s is at %s", name, address))
	}
	contains(t, o.Refusal(t, "node list --timeout 2s"), "Without a quorum")
	contains(t, o.Metroctl(t, "cluster rediscover", addresses...), want...)
	o.AwaitReturn(t, records...)
	o.awaitWhole(t)
}
