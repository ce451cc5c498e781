package netpolicy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"metropolis.local/metropolis/internal/network/nft"
)

// A model answers one question at a time, as the API's documentation does.
type model struct {
	policies   []*networkingv1.NetworkPolicy
	namespaces map[string]labels.Set
	pods       map[*host]*corev1.Pod
}

func matches(s *metav1.LabelSelector, set labels.Set) bool {
	return must(metav1.LabelSelectorAsSelector(s)).Matches(set)
}

func (m model) allows(p probe) bool {
	return m.sideAllows("Egress", p.from, p.to, p) && m.sideAllows("Ingress", p.to, p.from, p)
}

func (m model) sideAllows(side networkingv1.PolicyType, self, other *host, p probe) bool {
	isolated := false
	for _, policy := range m.policies {
		pod, spec := m.pods[self], policy.Spec
		if pod == nil || pod.Namespace != policy.Namespace || !matches(&spec.PodSelector, pod.Labels) || !slices.Contains(spec.PolicyTypes, side) {
			continue
		}
		isolated = true
		for _, r := range spec.Ingress {
			if side == "Ingress" && m.isPeer(r.From, policy.Namespace, other) && m.isPort(r.Ports, p) {
				return true
			}
		}
		for _, r := range spec.Egress {
			if side == "Egress" && m.isPeer(r.To, policy.Namespace, other) && m.isPort(r.Ports, p) {
				return true
			}
		}
	}
	return !isolated
}

func (m model) isPeer(peers []networkingv1.NetworkPolicyPeer, namespace string, h *host) bool {
	within := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(h.address) }
	return len(peers) == 0 || slices.ContainsFunc(peers, func(peer networkingv1.NetworkPolicyPeer) bool {
		switch pod := m.pods[h]; {
		case peer.IPBlock != nil:
			return within(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, within)
		case pod == nil, peer.PodSelector != nil && !matches(peer.PodSelector, pod.Labels):
			return false
		case peer.NamespaceSelector == nil:
			return pod.Namespace == namespace
		default:
			return matches(peer.NamespaceSelector, m.namespaces[pod.Namespace])
		}
	})
}

func (m model) isPort(ports []networkingv1.NetworkPolicyPort, p probe) bool {
	return len(ports) == 0 || slices.ContainsFunc(ports, func(port networkingv1.NetworkPolicyPort) bool {
		switch {
		case *port.Protocol != p.protocol:
			return false
		case port.Port == nil:
			return true
		case port.Port.Type == intstr.String:
			named := corev1.ContainerPort{Name: port.Port.StrVal, Protocol: p.protocol, ContainerPort: p.port}
			return m.pods[p.to] != nil && slices.Contains(m.pods[p.to].Spec.Containers[0].Ports, named)
		case port.EndPort != nil:
			return port.Port.IntVal <= p.port && p.port <= *port.EndPort
		default:
			return port.Port.IntVal == p.port
		}
	})
}

// dice draws from small sets of values, so that policies often apply and overlap.
type dice struct{ *rand.Rand }

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

func some[T any](d dice, most int, draw func() T) (drawn []T) {
	for range d.IntN(most + 1) {
		drawn = append(drawn, draw())
	}
	return drawn
}

func (d dice) labels() labels.Set {
	return pick(d, nil, labels.Set{"app": "a"}, labels.Set{"app": "b"}, labels.Set{"app": "a", "tier": "x"})
}

func (d dice) selector() *metav1.LabelSelector {
	return must(metav1.ParseToLabelSelector(pick(d, "", "", "app=a", "app=b", "app in (a,b)", "app notin (a)", "tier", "!tier,app=a")))
}

func (d dice) protocol() corev1.Protocol { return pick[corev1.Protocol](d, "TCP", "UDP", "SCTP") }

func (d dice) peer() networkingv1.NetworkPolicyPeer {
	return pick(d, []networkingv1.NetworkPolicyPeer{
		{PodSelector: d.selector()},
		{NamespaceSelector: d.selector()},
		{NamespaceSelector: d.selector(), PodSelector: d.selector()},
		{IPBlock: &networkingv1.IPBlock{CIDR: pick(d, "192.0.2.0/24", "10.192.1.3/32", "10.192.2.9/24", "::/0")}},
		{IPBlock: &networkingv1.IPBlock{CIDR: "0.0.0.0/0", Except: some(d, 3, func() string {
			return pick(d, "10.192.0.0/11", "10.192.1.2/31", "192.0.2.128/25", "192.0.2.0/24")
		})}},
	}...)
}

func (d dice) port() networkingv1.NetworkPolicyPort {
	protocol, number := new(d.protocol()), 80+d.Int32N(4)
	return pick(d, []networkingv1.NetworkPolicyPort{
		{Protocol: protocol},
		{Protocol: protocol, Port: new(intstr.FromInt32(number))},
		{Protocol: protocol, Port: new(intstr.FromInt32(number)), EndPort: new(number + pick[int32](d, 0, 1, 300))},
		{Protocol: protocol, Port: new(intstr.FromString(pick(d, "web", "admin")))},
	}...)
}

func (d dice) policy() *networkingv1.NetworkPolicy {
	policy := &networkingv1.NetworkPolicy{Spec: networkingv1.NetworkPolicySpec{
		PodSelector: *d.selector(),
		PolicyTypes: pick(d, [][]networkingv1.PolicyType{{"Ingress"}, {"Egress"}, {"Ingress", "Egress"}}...),
		Ingress: some(d, 3, func() networkingv1.NetworkPolicyIngressRule {
			return networkingv1.NetworkPolicyIngressRule{From: some(d, 2, d.peer), Ports: some(d, 3, d.port)}
		}),
		Egress: some(d, 3, func() networkingv1.NetworkPolicyEgressRule {
			return networkingv1.NetworkPolicyEgressRule{To: some(d, 2, d.peer), Ports: some(d, 3, d.port)}
		}),
	}}
	policy.Namespace = pick(d, "x", "y")
	return policy
}

// world draws a cluster, as the model and as the node see it.
func (d dice) world(pods []*host) (model, view) {
	m := model{
		policies:   append(some(d, 4, d.policy), d.policy()),
		namespaces: map[string]labels.Set{"x": d.labels(), "y": d.labels()},
		pods:       map[*host]*corev1.Pod{},
	}
	v := view{policies: m.policies, namespaces: m.namespaces}
	for _, h := range pods {
		m.pods[h] = newPod(pick(d, "x", "y"), h.link, d.labels(), h.address.String())
		for _, name := range []string{"web", "admin"} {
			ports := &m.pods[h].Spec.Containers[0].Ports
			*ports = append(*ports, corev1.ContainerPort{Name: name, Protocol: d.protocol(), ContainerPort: 80 + d.Int32N(4)})
		}
		described, _ := describe(m.pods[h])
		v.pods = append(v.pods, described)
		if h.local() {
			v.links = append(v.links, link{name: h.link, address: h.address})
		}
	}
	return m, v
}

func (h *host) local() bool { return strings.HasPrefix(h.link, "veth") }

func TestRandomPoliciesAgreeWithTheModel(t *testing.T) {
	reset(t)
	pods := []*host{
		newHost(t, "veth00000002", "10.192.1.2"), newHost(t, "veth00000003", "10.192.1.3"), newHost(t, "veth00000004", "10.192.1.4"),
		newHost(t, "mesh2", "10.192.2.2"), newHost(t, "mesh3", "10.192.2.3"),
	}
	hosts := append(slices.Clone(pods), newHost(t, "uplink1", "192.0.2.1"), newHost(t, "uplink2", "192.0.2.200"))
	var probes []probe
	for _, from := range hosts {
		for _, to := range hosts {
			for protocol := range wire() {
				for port := int32(80); port < 84 && from != to && (from.local() || to.local()); port++ {
					probes = append(probes, probe{from: from, to: to, protocol: protocol, port: port, source: uint16(1024 + len(probes))})
				}
			}
		}
	}
	outcomes := map[bool]int{}
	var c compiler
	var loaded ruleset
	for seed := range uint64(100) {
		m, v := dice{rand.New(rand.NewPCG(seed, 0))}.world(pods)
		// Each world is reached by two changes, the second of which leaves the pods alone.
		partial := v
		partial.policies = v.policies[:len(v.policies)/2]
		before := c.compile(partial)
		must(0, nft.Load(t.Context(), before.script(loaded)))
		loaded = c.compile(v)
		script := loaded.script(before)
		if err := nft.Load(t.Context(), script); err != nil {
			t.Fatalf("seed %d: %v\n%s", seed, err, script)
		}
		must(0, netlink.ConntrackTableFlush(netlink.ConntrackTable))
		for p, arrived := range deliver(probes...) {
			if outcomes[arrived]++; arrived != m.allows(p) {
				t.Fatalf("seed %d: %s: arrived is %t\n%v\n%s", seed, p, arrived, m.policies, script)
			}
		}
	}
	if min(outcomes[true], outcomes[false]) < max(outcomes[true], outcomes[false])/10 {
		t.Errorf("the policies drawn are too one-sided to prove much: %v", outcomes)
	}
}

// webOnly lets nothing into the pods of the namespace x, but for port 80.
func whole(v view) string { return new(compiler).compile(v).script(ruleset{}) }

func TestAChangeRewritesFewRules(t *testing.T) {
	var c compiler
	v := crowd(500)
	before := c.compile(v)
	if script := c.compile(v).script(before); script != "" {
		t.Errorf("with no change, the script is %.200s", script)
	}
	v.policies = append(v.policies, appPolicy(500))
	if part, all := len(c.compile(v).script(before)), len(whole(v)); part == 0 || part > all/10 {
		t.Errorf("one more policy takes a script of %d bytes, and all of them %d", part, all)
	}
}

func webOnly(hosts ...*host) view {
	v := view{policies: []*networkingv1.NetworkPolicy{newPolicy("web", networkingv1.NetworkPolicyIngressRule{
		Ports: []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt32(80))}},
	})}}
	for _, h := range hosts {
		v.pods = append(v.pods, pod{Namespace: "x", Address: h.address})
		v.links = append(v.links, link{name: h.link, address: h.address})
	}
	return v
}

func TestServicesAreJudgedByTheirEndpoints(t *testing.T) {
	reset(t)
	client, server := newHost(t, "veth00000002", "10.192.1.2"), newHost(t, "veth00000003", "10.192.1.3")
	must(0, nft.Load(t.Context(), whole(webOnly(client, server))+fmt.Sprintf(`table ip services {
		chain in { type nat hook prerouting priority dstnat; ip daddr 10.224.0.9 tcp dport 81 dnat to %[1]s:80; ip daddr 10.224.0.9 tcp dport 80 dnat to %[1]s:81; }
		chain out { type nat hook postrouting priority srcnat; ip saddr %[1]s ip daddr %[1]s masquerade; }
	}`, server.address)))
	service := netip.MustParseAddr("10.224.0.9")
	for p, want := range map[probe]bool{
		{from: client, to: server, protocol: "TCP", port: 81, source: 2001, via: service}: true,
		{from: client, to: server, protocol: "TCP", port: 80, source: 2002, via: service}: false,
		{from: server, to: server, protocol: "TCP", port: 80, source: 2003, via: service}: true,
	} {
		if got := deliver(p)[p]; got != want {
			t.Errorf("%s: arrived is %t", p, got)
		}
	}
}

func TestRulesAreReplacedAtomically(t *testing.T) {
	reset(t)
	client, server := newHost(t, "veth00000002", "10.192.1.2"), newHost(t, "veth00000003", "10.192.1.3")
	script := whole(webOnly(client, server))
	must(0, nft.Load(t.Context(), script))
	done := make(chan struct{})
	var loading sync.WaitGroup
	defer loading.Wait()
	loading.Go(func() {
		defer close(done)
		for range 30 {
			must(0, nft.Load(t.Context(), script))
		}
	})
	for {
		var probes []probe
		for i := range uint16(200) {
			probes = append(probes, probe{from: client, to: server, protocol: "TCP", port: int32(80 + i%2), source: 1024 + i})
		}
		for p, arrived := range deliver(probes...) {
			if arrived != (p.port == 80) {
				t.Fatalf("%s: arrived is %t", p, arrived)
			}
		}
		select {
		case <-done:
			return
		default:
		}
	}
}

func TestAScriptCutShortChangesNothing(t *testing.T) {
	reset(t)
	script := whole(view{})
	for i, c := range script[:len(script)-2] {
		if c == '\n' && nft.Load(t.Context(), script[:i+1]) == nil {
			t.Errorf("this was loaded:\n%s", script[:i+1])
		}
	}
}
