package controller

import (
	"strings"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	ktesting "k8s.io/client-go/testing"

	"metropolis.local/metropolis/internal/kubernetes/fakeapi"
	pb "metropolis.local/proto/metropolis/v1"

	"metropolis.local/metropolis/internal/trust/identity"
)

// A nodeTest is a running reconciler, in a synctest bubble.
type nodeTest struct {
	*testing.T
	api     *fake.Clientset
	curator *fakeCurator
	roster  *roster
}

func testNodes(t *testing.T, f func(nodeTest)) {
	synctest.Test(t, func(t *testing.T) {
		curator := &fakeCurator{}
		n := nodeTest{T: t, api: fakeapi.New(), curator: curator, roster: &roster{curator: curator}}
		start(t, (&nodeReconciler{client: n.api, roster: n.roster}).run)
		synctest.Wait()
		f(n)
	})
}

func (n nodeTest) setRoster(entries ...*pb.RosterEntry) {
	n.curator.list.Set(entries)
	n.roster.latest.Set(membersOf(entries...))
	synctest.Wait()
}

func (n nodeTest) register(name string, labels map[string]string) {
	n.Helper()
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels, ResourceVersion: "7"}}
	_, err := n.api.CoreV1().Nodes().Create(n.Context(), node, metav1.CreateOptions{})
	check(n.T, err)
	synctest.Wait()
}

// get returns nil if there is no such Node.
func (n nodeTest) get(name string) *corev1.Node {
	n.Helper()
	node, err := n.api.CoreV1().Nodes().Get(n.Context(), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	check(n.T, err)
	return node
}

func (n nodeTest) writes() (writes []ktesting.Action) {
	for _, action := range n.api.Actions() {
		if action.Matches("patch", "nodes") || action.Matches("delete", "nodes") {
			writes = append(writes, action)
		}
	}
	return writes
}

func TestNodeFollowsItsEntry(t *testing.T) {
	testNodes(t, func(t nodeTest) {
		before := entry("a", "mcw")
		before.Labels = map[string]string{"rack": "1", "disk": "ssd", identity.NodeIDLabel: "b"}
		t.setRoster(before)
		t.register("node-a", map[string]string{identity.NodeIDLabel: "a", "theirs": "x"})
		node := t.get("node-a")
		want := map[string]string{identity.NodeIDLabel: "a", "theirs": "x", "rack": "1", "disk": "ssd", workerLabel: "", controlPlaneLabel: ""}
		if diff := cmp.Diff(want, node.Labels); diff != "" {
			t.Errorf("labels at first (-want +got):\n%s", diff)
		}
		if node.Spec.PodCIDR != before.GetPodCidr() || node.Annotations[identity.NodeIDLabel] != "a" {
			t.Errorf("the pod range is %q and the annotations are %v", node.Spec.PodCIDR, node.Annotations)
		}

		after := entry("a", "w")
		after.Labels = map[string]string{"rack": "2"}
		t.setRoster(after)
		want = map[string]string{identity.NodeIDLabel: "a", "theirs": "x", "rack": "2", workerLabel: ""}
		if diff := cmp.Diff(want, t.get("node-a").Labels); diff != "" {
			t.Errorf("labels after a change (-want +got):\n%s", diff)
		}
		if writes := t.writes(); len(writes) != 2 {
			t.Errorf("two changes took %d writes", len(writes))
		}
	})
}

func TestNodeKeepsItsTaints(t *testing.T) {
	testNodes(t, func(t nodeTest) {
		tainted := entry("a", "w")
		tainted.Taints = []string{"dedicated=db:NoSchedule"}
		t.setRoster(tainted)
		t.register("node-a", map[string]string{identity.NodeIDLabel: "a"})
		node := t.get("node-a")
		theirs := corev1.Taint{Key: "theirs", Effect: corev1.TaintEffectNoExecute}
		node.Spec.Taints = []corev1.Taint{theirs}
		_, err := t.api.CoreV1().Nodes().Update(t.Context(), node, metav1.UpdateOptions{})
		check(t.T, err)
		synctest.Wait()
		want := []corev1.Taint{theirs, {Key: "dedicated", Value: "db", Effect: corev1.TaintEffectNoSchedule}}
		if diff := cmp.Diff(want, t.get("node-a").Spec.Taints); diff != "" {
			t.Errorf("taints after an edit by hand (-want +got):\n%s", diff)
		}
		fromBefore := entry("a", "w")
		fromBefore.ListsTaints = false
		t.setRoster(fromBefore)
		if diff := cmp.Diff(want, t.get("node-a").Spec.Taints); diff != "" {
			t.Errorf("taints by the word of an older curator (-want +got):\n%s", diff)
		}
		t.setRoster(entry("a", "w"))
		if diff := cmp.Diff(want[:1], t.get("node-a").Spec.Taints); diff != "" {
			t.Errorf("taints once the cluster keeps none (-want +got):\n%s", diff)
		}
		if writes := t.writes(); len(writes) != 3 {
			t.Errorf("three changes took %d writes", len(writes))
		}
	})
}

func TestOnlyOurFormerWorkersAreDeleted(t *testing.T) {
	testNodes(t, func(t nodeTest) {
		t.setRoster(entry("kept", "w"), entry("demoted", "w"), entry("deleted", "w"))
		for _, id := range []string{"kept", "demoted", "deleted", "never-seen"} {
			t.register("node-"+id, map[string]string{identity.NodeIDLabel: id})
		}
		t.register("virtual", nil)
		t.register("copy", map[string]string{identity.NodeIDLabel: "kept"})
		t.setRoster(entry("kept", "w"), entry("demoted", "m"))

		for name, want := range map[string]bool{
			"node-kept": true, "virtual": true, "copy": true,
			"node-demoted": false, "node-deleted": false, "node-never-seen": false,
		} {
			if exists := t.get(name) != nil; exists != want {
				t.Errorf("%s exists: %t", name, exists)
			}
		}
		if t.get("virtual").Annotations != nil || t.get("copy").Annotations != nil {
			t.Error("someone else's Node was marked")
		}
	})
}

func TestStaleRosterDecidesNothing(t *testing.T) {
	testNodes(t, func(t nodeTest) {
		added := entry("a", "w")
		added.Labels = map[string]string{"rack": "2"}
		t.curator.list.Set([]*pb.RosterEntry{added})
		t.register("node-a", map[string]string{identity.NodeIDLabel: "a"})
		if t.get("node-a") == nil {
			t.Fatal("a worker that the watch has yet to report was deleted")
		}

		t.roster.latest.Set(membersOf(entry("a", "w")))
		synctest.Wait()
		if rack := t.get("node-a").Labels["rack"]; rack != "2" {
			t.Errorf("a stale entry made the label %q", rack)
		}
	})
}

func TestNodeWritesAreConditional(t *testing.T) {
	testNodes(t, func(t nodeTest) {
		t.setRoster(entry("a", "w"))
		t.register("node-a", map[string]string{identity.NodeIDLabel: "a"})
		t.setRoster()
		writes := t.writes()
		if patch := writes[0].(ktesting.PatchAction).GetPatch(); !strings.Contains(string(patch), `"resourceVersion":"7"`) {
			t.Errorf("the patch is unconditional: %s", patch)
		}
		if writes[1].(ktesting.DeleteAction).GetDeleteOptions().Preconditions == nil {
			t.Error("the deletion is unconditional")
		}
	})
}
