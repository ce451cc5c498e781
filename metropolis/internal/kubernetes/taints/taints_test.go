package taints

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestEdit(t *testing.T) {
	current := []string{"a=1:NoExecute", "a=1:NoSchedule", "b:NoSchedule"}
	var many []string
	for i := range maxPerNode {
		many = append(many, fmt.Sprintf("k%d:NoSchedule", i))
	}
	for _, c := range []struct{ set, remove, want string }{
		{"a=2:NoSchedule", "", "[a=1:NoExecute a=2:NoSchedule b:NoSchedule]"},
		{"a=:PreferNoSchedule", "a b", "[a:PreferNoSchedule]"},
		{"", "a:NoExecute absent", "[a=1:NoSchedule b:NoSchedule]"},
		{"", "a=1:NoSchedule", "[a=1:NoExecute b:NoSchedule]"},
		{"a=1", "", "must end in :NoSchedule"},
		{"a:noschedule", "", "must end in :NoSchedule"},
		{"", "a:", "must end in :NoSchedule"},
		{":NoSchedule", "", "cannot be a taint's key"},
		{"a=1,b=2:NoSchedule", "", "cannot be a taint's value"},
		{"a=1:NoSchedule a=2:NoSchedule", "", "named twice"},
		{corev1.TaintNodeNotReady + ":NoSchedule", "", "passing state"},
		{strings.Join(many, " "), "a", "33 taints, and the limit is 32"},
	} {
		if next, err := Edit(current, strings.Fields(c.set), strings.Fields(c.remove)); !strings.Contains(fmt.Sprint(next, err), c.want) {
			t.Errorf("set %q and remove %q: got %v, %v; want %s", c.set, c.remove, next, err, c.want)
		}
	}
}

func TestRegistrationKeepsTheUsersTaints(t *testing.T) {
	for before, want := range map[string]string{"--v=2": "", "--register-with-taints=a:NoExecute --v=2": "a:NoExecute,"} {
		if got := RegistrationFlag(strings.Fields(before)); got != "--register-with-taints="+want+"metropolis.local/awaits-taints:NoSchedule" {
			t.Errorf("after %q: got %q", before, got)
		}
	}
}

// Whatever came before, a Node ends with the kept taints and those of others, and then needs no more writes.
func TestMergeSettles(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	theirs := corev1.Taint{Key: "a", Effect: corev1.TaintEffectPreferNoSchedule, TimeAdded: &metav1.Time{}}
	node := &corev1.Node{Spec: corev1.NodeSpec{Taints: []corev1.Taint{theirs, {Key: pendingKey, Effect: corev1.TaintEffectNoSchedule}}}}
	var kept []string
	for range 500 {
		var err error
		text := pick("a", "b") + pick("", "=1", "=2") + pick(":NoSchedule", ":NoExecute")
		if kept, err = Edit(kept, []string{text}[:random.IntN(2)], []string{pick("a", "b:NoExecute", "c")}); err != nil {
			t.Fatal(err)
		}
		node.Spec.Taints = Merge(node, kept)
		node.Annotations = map[string]string{Annotation: Annotate(kept)}

		var got []string
		for _, taint := range node.Spec.Taints[1:] {
			got = append(got, taint.ToString())
		}
		if slices.Sort(got); node.Spec.Taints[0] != theirs || !slices.Equal(got, kept) || !slices.Equal(Merge(node, kept), node.Spec.Taints) {
			t.Fatalf("for %v the Node has %v, and then %v", kept, node.Spec.Taints, Merge(node, kept))
		}
		// Someone takes one off with kubectl.
		node.Spec.Taints = node.Spec.Taints[:max(1, len(node.Spec.Taints)-random.IntN(2))]
	}
}
