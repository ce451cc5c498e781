package netpolicy

import (
	"fmt"
	"net/netip"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// BenchmarkChange is what one change costs one of 50 nodes that run 2,000 pods,
// under 200 policies that each admit every pod.
func BenchmarkChange(b *testing.B) {
	v := view{namespaces: map[string]labels.Set{"x": nil}}
	for i := range 2000 {
		address := netip.AddrFrom4([4]byte{10, 192, byte(i / 40), byte(2 + i%40)})
		v.pods = append(v.pods, pod{Namespace: "x", Labels: labels.Set{"app": fmt.Sprint(i % 200)}, Address: address})
		if i < 40 {
			v.links = append(v.links, link{name: fmt.Sprintf("veth%08x", i), address: address})
		}
	}
	for i := range 200 {
		policy := newPolicy(fmt.Sprint(i), networkingv1.NetworkPolicyIngressRule{
			From: []networkingv1.NetworkPolicyPeer{{NamespaceSelector: &metav1.LabelSelector{}}},
		})
		policy.Spec.PodSelector.MatchLabels = labels.Set{"app": policy.Name}
		v.policies = append(v.policies, policy)
	}
	for b.Loop() {
		must(0, load(b.Context(), compile(v)))
	}
}
