// Package drain moves the pods off a Kubernetes Node.
//
// It picks pods as kubectl does, so DaemonSets' pods stay, and evicts them, so disruption budgets
// hold. It never lifts a cordon that it did not make. It does no waiting of its own: the caller
// repeats Step, through whichever apiserver is then alive.
package drain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	kubectldrain "k8s.io/kubectl/pkg/drain"
)

// Drain is one attempt to empty a Node.
type Drain struct {
	Node string
	// Force deletes the pods that cannot be evicted.
	Force bool
	// Dead says that the kubelet is gone, and will never confirm that a pod has stopped.
	Dead bool
	// Returning says that the Node will be back. A pod that nothing would replace then stays, and the
	// drain waits only until its disruption budget would let it go.
	Returning bool
	// Warn is told, once each, of what is lost and of what stands in the way.
	Warn func(string)

	// chosen is fixed by the first Step. A pod that is pinned to the Node ignores the cordon, and
	// its replacements would otherwise be evicted without end.
	chosen map[types.UID]bool
	warned map[string]bool
}

// Step cordons the Node and evicts what it can. It describes what remains, or returns "" when done.
func (d *Drain) Step(ctx context.Context, kube kubernetes.Interface) (string, error) {
	if err := cordon(ctx, kube, d.Node); err != nil {
		return "", fmt.Errorf("cordoning: %w", err)
	}
	pods, err := d.pods(ctx, kube)
	if err != nil {
		return "", fmt.Errorf("listing pods: %w", err)
	}
	for _, warning := range d.irreplaceable(pods) {
		d.warn(warning)
	}
	var blocked, stopping []string
	for _, pod := range pods {
		obstacle, err := d.remove(ctx, kube, &pod)
		switch {
		case err != nil:
			return "", fmt.Errorf("evicting pod %s: %w", nameOf(&pod), err)
		case obstacle != "":
			blocked = append(blocked, obstacle)
		case !d.spares(&pod):
			stopping = append(stopping, fmt.Sprintf("pod %s is stopping", nameOf(&pod)))
		}
	}
	overdrawn, err := d.overdrawnBudgets(ctx, kube, pods)
	if err != nil {
		return "", fmt.Errorf("reading disruption budgets: %w", err)
	}
	remaining := slices.Concat(blocked, overdrawn, stopping)
	const most = 5
	switch {
	case d.Dead:
		return "", nil
	case len(remaining) > most:
		return fmt.Sprintf("%s; and %d more", strings.Join(remaining[:most], "; "), len(remaining)-most), nil
	}
	return strings.Join(remaining, "; "), nil
}

// overdrawnBudgets names those that would let each of the pods that stay go down, but not all together.
// A dry run of an eviction takes nothing from its budget.
func (d *Drain) overdrawnBudgets(ctx context.Context, kube kubernetes.Interface, pods []corev1.Pod) (obstacles []string, err error) {
	staying := slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool { return !d.spares(&pod) || pod.Status.Phase != corev1.PodRunning })
	if len(staying) < 2 || d.Force {
		return nil, nil
	}
	budgets, err := kube.PolicyV1().PodDisruptionBudgets(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, budget := range budgets.Items {
		selector, err := metav1.LabelSelectorAsSelector(budget.Spec.Selector)
		if err != nil {
			continue // The apiserver's evictions pass over it too.
		}
		var covered int32
		for _, pod := range staying {
			if pod.Namespace == budget.Namespace && selector.Matches(labels.Set(pod.Labels)) {
				covered++
			}
		}
		if covered > max(1, budget.Status.DisruptionsAllowed) {
			obstacles = append(obstacles, fmt.Sprintf("the disruption budget %s/%s allows %d of its pods to go down, and %d would",
				budget.Namespace, budget.Name, budget.Status.DisruptionsAllowed, covered))
		}
	}
	return obstacles, nil
}

// Preview returns the warnings with which the drain would begin, and changes nothing.
func (d Drain) Preview(ctx context.Context, kube kubernetes.Interface) ([]string, error) {
	pods, err := d.pods(ctx, kube)
	return d.irreplaceable(pods), err
}

func (d *Drain) irreplaceable(pods []corev1.Pod) (warnings []string) {
	for _, pod := range pods {
		switch {
		case d.spares(&pod):
			warnings = append(warnings, fmt.Sprintf("pod %s has no controller to replace it, so it stays, and is down while %s is", nameOf(&pod), d.Node))
		case isBare(&pod):
			warnings = append(warnings, fmt.Sprintf("pod %s has no controller to replace it", nameOf(&pod)))
		}
	}
	return warnings
}

func isBare(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && metav1.GetControllerOf(pod) == nil
}

func (d *Drain) spares(pod *corev1.Pod) bool { return d.Returning && isBare(pod) }

func (d *Drain) pods(ctx context.Context, kube kubernetes.Interface) ([]corev1.Pod, error) {
	helper := kubectldrain.Helper{Ctx: ctx, Client: kube, Force: true, IgnoreAllDaemonSets: true, DeleteEmptyDirData: true}
	list, errs := helper.GetPodsForDeletion(d.Node)
	if len(errs) > 0 {
		return nil, errors.Join(errs...)
	}
	pods := list.Pods()
	if d.chosen == nil {
		d.chosen, d.warned = map[types.UID]bool{}, map[string]bool{}
		for _, pod := range pods {
			d.chosen[pod.UID] = true
		}
	}
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !d.chosen[pod.UID] }), nil
}

// remove starts a pod's end, or says what prevents that.
func (d *Drain) remove(ctx context.Context, kube kubernetes.Interface, pod *corev1.Pod) (obstacle string, err error) {
	if pod.DeletionTimestamp != nil {
		return "", nil
	}
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
	if d.spares(pod) {
		options.DryRun = []string{metav1.DryRunAll}
	}
	err = evict(ctx, kube, pod, &options)
	if reason, refused := refusal(err); refused {
		obstacle = fmt.Sprintf("pod %s cannot be evicted: %s", nameOf(pod), reason)
		if !d.Force {
			d.warn(obstacle)
			return obstacle, nil
		}
		if d.spares(pod) {
			return "", nil
		}
		d.warn(obstacle + "; deleting it")
		err = kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)
	}
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return "", nil
	}
	return "", err
}

// evict makes one request. The typed client would sleep through each Retry-After and hide the cause.
func evict(ctx context.Context, kube kubernetes.Interface, pod *corev1.Pod, options *metav1.DeleteOptions) error {
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Name: pod.Name, Namespace: pod.Namespace}, DeleteOptions: options}
	return kube.PolicyV1().RESTClient().Post().AbsPath("/api/v1").
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").
		MaxRetries(0).Body(eviction).Do(ctx).Error()
}

// refusal returns the apiserver's reason for keeping a pod, which names the budget if there is one.
func refusal(err error) (string, bool) {
	var status apierrors.APIStatus
	if !errors.As(err, &status) || apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return "", false
	}
	if cause, ok := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); ok {
		return cause.Message, true
	}
	return err.Error(), true
}

func (d *Drain) warn(text string) {
	if !d.warned[text] {
		d.warned[text] = true
		d.Warn(text)
	}
}

func nameOf(pod *corev1.Pod) string {
	return pod.Namespace + "/" + pod.Name
}
