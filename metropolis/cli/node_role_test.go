package cli

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	pb "metropolis.local/proto/metropolis/v1"
)

func wantRoles(t *testing.T, node, roles string) {
	t.Helper()
	succeeds(t, "node list --columns roles "+node).prints("ROLES " + roles)
}

func TestControlPlaneMovesByRolesAlone(t *testing.T) {
	c := newCluster(t, "cm,kc", "", "")
	c.locked(func() { c.elections = 2 })
	succeeds(t, "node add role KC,consensusmember node-2").prints("node-2 runs ConsensusMember,KubernetesController").says("2 consensus members")
	if r := succeeds(t, "node add role cm node-3"); r.stderr != "" {
		t.Errorf("three members drew a warning: %s", r.stderr)
	}
	fails(t, "node remove role cm node-1").says("node-1: a controller must be a consensus member")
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
		c.kube.node("node-3").Status.Conditions[0] = corev1.NodeCondition{Type: corev1.NodeReady, Message: "no network"}
	})
	fails(t, "node add role cm node-2 --timeout 2s").says("timed out waiting for node-2 to run ConsensusMember", "has not caught up")
	fails(t, "node add role kw node-3 --timeout 2s").says("timed out waiting for node-3 to be Ready in Kubernetes: no network")
	fails(t, "node label node-4 a=b --timeout 2s").says("the Node lacks a=b")
	fails(t, "node remove role kw node-4 --timeout 2s").says("KubernetesWorker is stopping")
	fails(t, "node delete node-4 --yes --timeout 2s").says("timed out waiting for node-4 to leave")
	succeeds(t, "node add role kw node-2 --no-wait").prints("node-2 will run KubernetesWorker")
}

func TestWorkerLeavesAndReturns(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw")
	c.runPods(plainPod, daemonPod, pinnedPod)
	succeeds(t, "node remove role kw node-2")
	succeeds(t, "node remove role kw node-2")
	c.wantKubernetes("node-2", true, daemonPod, pinnedPod)
	succeeds(t, "node add role kw node-2")
	c.wantKubernetes("node-2", false, daemonPod, pinnedPod)
}

func TestFirstControllerLiftsOurCordons(t *testing.T) {
	c := newCluster(t, "cm,kc,kw")
	succeeds(t, "node remove role kc,kw node-1")
	succeeds(t, "node add role kw node-1")
	c.wantKubernetes("node-1", true)
	succeeds(t, "node add role kc node-1")
	c.wantKubernetes("node-1", false)
}

func TestOperatorsCordonStays(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw")
	c.locked(func() { c.kube.node("node-2").Spec.Unschedulable = true })
	succeeds(t, "node remove role kw node-2")
	succeeds(t, "node add role kw node-2").says("stays cordoned")
	c.wantKubernetes("node-2", true)
}

func TestBudgetBlocksUntilForced(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw")
	c.runPods(guardedPod)
	fails(t, "node remove role kw node-2 --timeout 2s").says("pod default/guarded", "disruption budget guard", "--force")
	c.wantKubernetes("node-2", false, guardedPod)
	wantRoles(t, "node-2", "KubernetesWorker")

	succeeds(t, "node remove role kw node-2 --force")
	c.wantKubernetes("node-2", true)
	wantRoles(t, "node-2", "-")
}

func TestRefusedChangeEvictsNothing(t *testing.T) {
	c := newCluster(t, "cm,kc,kw")
	c.runPods(plainPod)
	fails(t, "node remove role cm,kw node-1").says("must be a consensus member")
	fails(t, "node delete node-1 --yes").says("last consensus member")
	c.wantKubernetes("node-1", false, plainPod)
}

func TestForceNeedsNoAPIServer(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw", "kw")
	c.stop["node-1/apiserver"]()
	fails(t, "node remove role kw node-2 --timeout 2s").says("no apiserver is ready", "--force")
	succeeds(t, "node remove role kw node-2 --force").says("not drained")

	succeeds(t, "node remove role kc node-1")
	fails(t, "node remove role kw node-3").says("no node is a KubernetesController", "--force")
	succeeds(t, "node remove role kw node-3 --force")
}

func TestOnlyALiveNodesPodsAreAwaited(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw")
	c.runPods(slowPod)
	fails(t, "node remove role kw node-2 --timeout 2s").says("pod default/slow is stopping")
	c.locked(func() { c.nodes[1].Health = pb.Health_HEALTH_HEARTBEAT_TIMEOUT })
	if r := succeeds(t, "node remove role kw node-2"); r.stderr != "" {
		t.Errorf("a dead node's pods were waited for: %s", r.stderr)
	}
}

func TestDelete(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw", "")
	c.locked(func() { c.nodes[2].Name = "node-2b" })
	c.runPods(plainPod)
	fails(t, "node delete node-2").says("This deletes node-2", "--yes")
	c.wantKubernetes("node-2", false, plainPod)
	for range 2 {
		succeeds(t, "--yes node delete node-2").prints("node-2 is deleted")
		succeeds(t, "node list --columns name").prints("NAME node-1 node-2b")
	}
	c.wantKubernetes("node-2", true)
}

func TestApproveAndLabel(t *testing.T) {
	c := newCluster(t, "cm,kc,kw", "", "")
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
