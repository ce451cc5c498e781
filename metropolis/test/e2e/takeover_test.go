package e2e

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/test/internal/cluster"
)

const (
	// crashBound is how soon another controller does a crashed one's work.
	crashBound = 15 * time.Second
	// handOverBound is too soon for a lease of 10 s, renewed each second, to have merely run out.
	handOverBound = 8 * time.Second
	// removalBound is too soon for a balancer's probes, which need 2.5 s, to have been the cause.
	removalBound = 2 * time.Second
)

// leaseHolder returns the node on which a component leads.
func leaseHolder(t *testing.T, kube kubernetes.Interface, component string) (string, error) {
	lease, err := kube.CoordinationV1().Leases(metav1.NamespaceSystem).Get(t.Context(), component, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	if lease.Spec.HolderIdentity == nil || *lease.Spec.HolderIdentity == "" {
		return "", fmt.Errorf("no %s leads", component)
	}
	node, _, _ := strings.Cut(*lease.Spec.HolderIdentity, "_")
	return node, nil
}

// eachLeaseHolder calls f with a node and the components that lead on it, until it has been called
// for both the controller-manager and the scheduler.
func (b *balancers) eachLeaseHolder(t *testing.T, f func(node string, components []string)) {
	for pending := []string{"kube-controller-manager", "kube-scheduler"}; len(pending) > 0; {
		leading := map[string][]string{}
		for _, component := range pending {
			cluster.Eventually(t, component+" to lead", func() error {
				node, err := leaseHolder(t, b.Kubernetes(), component)
				if err == nil {
					leading[node] = append(leading[node], component)
				}
				return err
			})
		}
		node := slices.Min(slices.Collect(maps.Keys(leading)))
		f(node, leading[node])
		pending = without(pending, leading[node]...)
	}
}

// awaitTakeover times how long after began each component leads on another node than from.
func (b *balancers) awaitTakeover(t *testing.T, from string, components []string, began time.Time, bound time.Duration) {
	kube := b.KubernetesAt(b.Node(t, without(b.controllers, from)[0]).Address)
	cluster.Eventually(t, "a takeover from "+from, func() error {
		for _, component := range components {
			if node, err := leaseHolder(t, kube, component); err == nil && node != from {
				within(t, "the takeover of "+component, time.Since(began), bound)
				components = without(components, component)
			}
		}
		if len(components) > 0 {
			return fmt.Errorf("%s have not moved", components)
		}
		return nil
	})
}

func (b *balancers) handOver(t *testing.T) {
	b.eachLeaseHolder(t, func(node string, components []string) {
		held := b.hold(t)
		began := time.Now()
		b.Metroctl(t, "node remove role kc --no-wait", node)
		b.awaitTakeover(t, node, components, began, handOverBound)
		within(t, "closing its connections", b.awaitLeaving(t, held, node).Sub(began), removalBound)
		b.Metroctl(t, "node remove role kc", node)
		b.Metroctl(t, "node add role kc", node)
	})
}

func (b *balancers) crashLeaseHolders(t *testing.T) {
	b.eachLeaseHolder(t, func(node string, components []string) {
		b.hold(t)
		record := b.Record(t, node)
		began := time.Now()
		b.Metroctl(t, "local kill", node)
		b.sample(t)
		b.awaitTakeover(t, node, components, began, crashBound)
		b.Metroctl(t, "local start", node)
		b.AwaitReturn(t, record)
	})
}

func (b *balancers) freezeAddressHolder(t *testing.T) {
	var nodes []cluster.Node
	for _, name := range b.controllers {
		nodes = append(nodes, b.Node(t, name))
	}
	holds := func(n cluster.Node) bool { return n.Holds(t, b.APIAddress()) }
	awaitHolder := func(among []cluster.Node) (i int) {
		cluster.Eventually(t, "a node to take the address", func() error {
			if i = slices.IndexFunc(among, holds); i < 0 {
				return errors.New("none has it")
			}
			return nil
		})
		return i
	}
	i := awaitHolder(nodes)
	frozen, others := nodes[i], slices.Delete(slices.Clone(nodes), i, i+1)

	began := time.Now()
	b.Metroctl(t, "local freeze", frozen.Name)
	if !holds(frozen) {
		t.Fatalf("%s lost the address before it froze", frozen.Name)
	}
	heir := others[awaitHolder(others)]
	t.Logf("the takeover of the floating address: %.2f s", time.Since(began).Seconds())
	if holds(frozen) {
		t.Errorf("%s took the address while %s still had it", heir.Name, frozen.Name)
	}
	b.Kubectl(t, "get namespace default")

	b.Metroctl(t, "local thaw", frozen.Name)
	b.AwaitMembers(t, b.controllers...)
	b.hold(t)
	if holds(frozen) && slices.ContainsFunc(others, holds) {
		t.Errorf("%s has taken the address back, and now two have it", frozen.Name)
	}
}
