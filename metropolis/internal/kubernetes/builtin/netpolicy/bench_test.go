package netpolicy

import (
	"fmt"
	"net/netip"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"metropolis.local/metropolis/internal/network/nft"
)

// crowd is what one of 50 nodes sees of 2,000 pods, under policies that each admit every pod.
func crowd(policies int) view {
	v := view{namespaces: map[string]labels.Set{"x": nil}}
	for i := range 2000 {
		address := netip.AddrFrom4([4]byte{10, 192, byte(i / 40), byte(2 + i%40)})
		v.pods = append(v.pods, pod{Namespace: "x", Labels: labels.Set{"app": fmt.Sprint(i % 200)}, Address: address})
		if i < 40 {
			v.links = append(v.links, link{name: fmt.Sprintf("veth%08x", i), address: address})
		}
	}
	for i := range policies {
		v.policies = append(v.policies, appPolicy(i))
	}
	return v
}

// appPolicy selects ten pods, and opens a port of its own.
func appPolicy(i int) *networkingv1.NetworkPolicy {
	policy := newPolicy(fmt.Sprint(i), networkingv1.NetworkPolicyIngressRule{
		From:  []networkingv1.NetworkPolicyPeer{{NamespaceSelector: &metav1.LabelSelector{}}},
		Ports: []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt(1 + i%65535))}},
	})
	policy.Spec.PodSelector.MatchLabels = labels.Set{"app": fmt.Sprint(i % 200)}
	return policy
}

// BenchmarkChange is what one change costs a node, from its view to the kernel.
func BenchmarkChange(b *testing.B) {
	changes := map[string]func(v *view, i int){
		"policy": func(v *view, i int) { v.policies[i%len(v.policies)] = appPolicy(1000 + i) },
		"pod":    func(v *view, _ int) { v.pods = v.pods[:len(v.pods)-1] },
	}
	for _, kind := range []string{"policy", "pod"} {
		for _, policies := range []int{50, 500} {
			b.Run(fmt.Sprintf("%s/policies=%d", kind, policies), func(b *testing.B) {
				var c compiler
				v := crowd(policies)
				loaded := c.compile(v)
				must(0, nft.Load(b.Context(), removal+loaded.script(ruleset{})))
				for i := 0; b.Loop(); i++ {
					changes[kind](&v, i)
					next := c.compile(v)
					must(0, nft.Load(b.Context(), next.script(loaded)))
					loaded = next
				}
			})
		}
	}
}
