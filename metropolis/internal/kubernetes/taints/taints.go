// Package taints reads the taints that the cluster keeps for a node, and puts them on its Node.
// They are stored as kubectl takes them: KEY=VALUE:EFFECT.
package taints

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// Annotation lists the taints that the cluster has put on a Node. It leaves the others alone.
	Annotation = "metropolis.local/taints"
	// pendingKey is that of a taint with which a kubelet registers. It keeps pods away until the real ones are there.
	pendingKey = "metropolis.local/awaits-taints"

	maxPerNode = 32
)

// Edit returns the taints, sorted, after a change. A taint replaces one with the same key and effect.
// A removal is KEY, or KEY:EFFECT, and may have a value that does not count.
func Edit(current, set, remove []string) ([]string, error) {
	if max(len(set), len(remove)) > maxPerNode {
		return nil, fmt.Errorf("a change may set %d taints and remove as many", maxPerNode)
	}
	var added, dropped []corev1.Taint
	for _, text := range set {
		taint := split(text)
		if err := check(text, taint, true); err != nil {
			return nil, err
		}
		if slices.ContainsFunc(added, covers(taint)) {
			return nil, fmt.Errorf("the taint %s:%s is named twice", taint.Key, taint.Effect)
		}
		added = append(added, taint)
	}
	for _, text := range remove {
		taint := split(text)
		if err := check(text, taint, strings.Contains(text, ":")); err != nil {
			return nil, err
		}
		dropped = append(dropped, taint)
	}
	var next []string
	for _, text := range current {
		if !slices.ContainsFunc(slices.Concat(added, dropped), covers(split(text))) {
			next = append(next, text)
		}
	}
	for _, taint := range added {
		next = append(next, taint.ToString())
	}
	if len(next) > maxPerNode {
		return nil, fmt.Errorf("that would make %d taints, and the limit is %d", len(next), maxPerNode)
	}
	slices.Sort(next)
	return next, nil
}

// Annotate returns the value of Annotation for a Node that has these.
func Annotate(kept []string) string { return strings.Join(kept, ",") }

// RegistrationFlag has a kubelet register with the pending taint, beside any in the flags before it. The real
// taints would be out of date if they changed before it registers.
func RegistrationFlag(before []string) string {
	const name = "--register-with-taints="
	flag := name
	for _, other := range before {
		if strings.HasPrefix(other, name) && other != name {
			flag = other + ","
		}
	}
	return flag + pendingKey + ":" + string(corev1.TaintEffectNoSchedule)
}

// Merge returns the taints that node should have, if the cluster keeps these for it.
func Merge(node *corev1.Node, kept []string) []corev1.Taint {
	ours := []corev1.Taint{{Key: pendingKey}}
	for _, text := range slices.Concat(strings.Split(node.Annotations[Annotation], ","), kept) {
		ours = append(ours, split(text))
	}
	// One that is right stays in its place, with the time at which it was added.
	merged := slices.DeleteFunc(slices.Clone(node.Spec.Taints), func(taint corev1.Taint) bool {
		return slices.ContainsFunc(ours, covers(taint)) && !slices.Contains(kept, taint.ToString())
	})
	for _, text := range kept {
		if taint := split(text); !slices.ContainsFunc(merged, covers(taint)) {
			merged = append(merged, taint)
		}
	}
	return merged
}

func split(text string) corev1.Taint {
	pair, effect, _ := strings.Cut(text, ":")
	key, value, _ := strings.Cut(pair, "=")
	return corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
}

// covers returns whether another taint stands for this one. One with no effect stands for all of its key.
func covers(taint corev1.Taint) func(corev1.Taint) bool {
	return func(other corev1.Taint) bool {
		return other.Key == taint.Key && (other.Effect == "" || other.Effect == taint.Effect)
	}
}

// check refuses here what Kubernetes would refuse or undo later, where no one would be told.
func check(text string, taint corev1.Taint, needsEffect bool) error {
	if problems := validation.IsQualifiedName(taint.Key); len(problems) > 0 {
		return fmt.Errorf("%.80q cannot be a taint's key: %s", taint.Key, problems[0])
	}
	if problems := validation.IsValidLabelValue(taint.Value); len(problems) > 0 {
		return fmt.Errorf("%.80q cannot be a taint's value: %s", taint.Value, problems[0])
	}
	effects := []corev1.TaintEffect{corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute}
	if needsEffect && !slices.Contains(effects, taint.Effect) {
		return fmt.Errorf("the taint %.80q must end in :NoSchedule, :PreferNoSchedule or :NoExecute", text)
	}
	if domain, _, ok := strings.Cut(taint.Key, "/"); ok && slices.Contains([]string{"metropolis.local", "node.kubernetes.io", "node.cloudprovider.kubernetes.io"}, domain) {
		return fmt.Errorf("the taint %s tells of a passing state, so the cluster does not keep it", taint.Key)
	}
	return nil
}
