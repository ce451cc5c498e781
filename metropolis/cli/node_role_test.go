package cli

import (
	"testing"

	"google.golang.org/grpc/codes"

	pb "metropolis.local/proto/metropolis/v1"
)

func wantRoles(t *testing.T, node, roles string) {
	t.Helper()
	succeeds(t, "node list --columns roles "+node).prints("ROLES " + roles)
}

func TestControlPlaneMovesByRolesAlone(t *testing.T) {
	c := newCluster(t, "cm,kc", "", "")
	c.refuse(codes.Unavailable, "no leader")
	c.refuse(codes.Unavailable, "no leader")
	succeeds(t, "node add role KC,consensusmember node-2").prints("node-2 runs ConsensusMember,KubernetesController").says("2 consensus members")
	if r := succeeds(t, "node add role cm node-3"); r.stderr != "" {
		t.Errorf("three members drew a warning: %s", r.stderr)
	}
	c.refuse(codes.FailedPrecondition, "the curator's reason")
	fails(t, "node remove role cm node-1").says("node-1: the curator's reason")
	succeeds(t, "node remove role cm,kc node-1")
	c.kill("node-1")
	wantRoles(t, "node-1", "-")
}

func TestEachNodeIsReported(t *testing.T) {
	newCluster(t, "cm", "", "")
	fails(t, "node add role kw node-2 nowhere node-3").
		prints("node-2 runs KubernetesWorker node-3 runs KubernetesWorker").
		says("1 of 3 nodes failed", "nowhere: no such node")
}

func TestTimeoutNamesWhatWasAwaited(t *testing.T) {
	c := newCluster(t, "cm,kc", "", "", "kw")
	c.locked(func() {
		c.stuck["node-2"], c.stuck["node-4"] = true, true
		c.kube.notReady = map[string]string{"node-3": "no network"}
	})
	fails(t, "node add role cm node-2 --timeout 2s").says("timed out waiting for node-2 to run ConsensusMember", "has not caught up")
	fails(t, "node add role kw node-3 --timeout 2s").says("timed out waiting for node-3 to be Ready in Kubernetes: no network")
	fails(t, "node label node-4 a=b --timeout 2s").says("the Node lacks a=b")
	fails(t, "node remove role kw node-4 --timeout 2s").says("KubernetesWorker is stopping")
	fails(t, "node delete node-4 --yes --timeout 2s").says("timed out waiting for node-4 to leave")
	succeeds(t, "node add role kw node-2 --no-wait").prints("node-2 will run KubernetesWorker")
}

func TestDeletingAgainDoesNotMoveOnToAnotherNode(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw", "")
	c.locked(func() { c.nodes[2].Name = "node-2b" })
	for range 2 {
		succeeds(t, "--yes node delete node-2").prints("node-2 is deleted")
		succeeds(t, "node list --columns name").prints("NAME node-1 node-2b")
	}
}

func TestApproveAndLabel(t *testing.T) {
	c := newCluster(t, "cm", "", "")
	c.locked(func() {
		c.nodes[1].State, c.nodes[2].State = pb.NodeState_NODE_STATE_NEW, pb.NodeState_NODE_STATE_NEW
		c.stuck["node-3"] = true
	})
	succeeds(t, "node approve")
	succeeds(t, "node list --columns state").prints("STATE UP NEW NEW")
	fails(t, "node approve --all --timeout 2s").prints("node-2 is approved and up").says("node-3 to join")
	succeeds(t, "node approve --all").says("No node is waiting")

	succeeds(t, "node label node-1 a=1 b=x-")
	succeeds(t, "node label node-1 a- c=")
	succeeds(t, "node list node-1 --columns labels").prints("LABELS b=x-,c=")
}
