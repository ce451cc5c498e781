package netpolicy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"
)

// admittedSet records the admitted links for the next run. No rule reads it.
const admittedSet = "admitted"

// A view is all that one node's rules follow from.
type view struct {
	policies   []*networkingv1.NetworkPolicy
	namespaces map[string]labels.Set
	pods       []pod  // of all nodes
	links      []link // of this node's admitted pods
	strangers  []link // those of the links whose pods' labels are not known
}

// A direction says which address of a packet is the selected pod's.
type direction struct {
	policyType    networkingv1.PolicyType
	subject, peer string
}

// A rule is an ingress or an egress rule.
type rule struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

// compile returns the nft script that replaces the rules. Only addresses,
// numbers and link names reach it, and equal views give equal scripts.
//
// The chains stay hooked, and rules carry their own sets, so each packet meets
// either the old rules or the new ones. Only forwarded packets are judged, after
// Services have been translated: a pod and its own node can always talk.
func compile(v view) string {
	var names, ends, loops []string
	for _, l := range v.links {
		names = append(names, fmt.Sprintf("%q", l.name))
		ends = append(ends, fmt.Sprintf("%q . %s", l.name, l.address))
		loops = append(loops, fmt.Sprintf("%s . %[1]s", l.address))
	}
	forward := []string{
		`type filter hook forward priority filter; policy accept;`,
		`iifname != "veth*" oifname != "veth*" accept`,
	}
	elements := ""
	if len(v.links) == 0 {
		forward = append(forward, "drop")
	} else {
		elements = "elements = " + set(names) + ";"
		forward = append(forward,
			`iifname "veth*" iifname . ip saddr != `+set(ends)+` drop`,
			`oifname "veth*" oifname . ip daddr != `+set(ends)+` drop`,
			`ct state established,related accept`,
			`ip saddr . ip daddr `+set(loops)+` accept`,
			`jump from_pod`,
			`jump to_pod`,
		)
	}
	var b strings.Builder
	// The block opens on the first line, so that a script cut short does not parse.
	fmt.Fprintf(&b, "add table ip %[1]s; add set ip %[1]s %[2]s { type ifname; }; "+
		"flush set ip %[1]s %[2]s; flush table ip %[1]s; table ip %[1]s {\n", Table, admittedSet)
	fmt.Fprintf(&b, "set %s { type ifname; %s }\n", admittedSet, elements)
	chain := func(name string, rules []string) {
		fmt.Fprintf(&b, "chain %s {\n%s\n}\n", name, strings.Join(rules, "\n"))
	}
	chain("from_pod", v.chain(direction{networkingv1.PolicyTypeEgress, "ip saddr", "ip daddr"}))
	chain("to_pod", v.chain(direction{networkingv1.PolicyTypeIngress, "ip daddr", "ip saddr"}))
	chain("forward", forward)
	b.WriteString("}\n")
	return b.String()
}

// chain returns rules that return what d allows, and drop the rest.
func (v view) chain(d direction) []string {
	var allowed, isolated []string
	nearby := view{namespaces: v.namespaces}
	nearby.pods, _ = v.split(v.pods)
	for _, policy := range v.policies {
		if !slices.Contains(policy.Spec.PolicyTypes, d.policyType) {
			continue
		}
		for _, l := range v.strangers {
			if l.namespace == policy.Namespace {
				isolated = append(isolated, l.address.String())
			}
		}
		subjects := v.selectPods(policy.Namespace, nil, &policy.Spec.PodSelector)
		isolated = append(isolated, addresses(subjects)...)
		// Each packet has a pod of this node at one end, so another node's pods
		// need rules for this node's alone. That keeps the sets small.
		here, elsewhere := v.split(subjects)
		allowed = slices.Concat(allowed, v.allow(d, policy, here), nearby.allow(d, policy, elsewhere))
	}
	if len(isolated) == 0 {
		return nil
	}
	return append(distinct(allowed), d.subject+" "+set(isolated)+" drop")
}

func (v view) split(pods []pod) (here, elsewhere []pod) {
	for _, p := range pods {
		if slices.ContainsFunc(v.links, func(l link) bool { return l.address == p.Address }) {
			here = append(here, p)
		} else {
			elsewhere = append(elsewhere, p)
		}
	}
	return here, elsewhere
}

// allow returns the rules for what a policy allows some of the pods that it selects.
func (v view) allow(d direction, policy *networkingv1.NetworkPolicy, subjects []pod) (rules []string) {
	if len(subjects) == 0 {
		return nil
	}
	subject, servers := d.subject+" "+set(addresses(subjects)), v.pods
	if d.policyType == networkingv1.PolicyTypeIngress {
		servers = subjects
	}
	for _, r := range rulesOf(policy, d) {
		ports := matchPorts(r.ports, servers)
		for _, peer := range v.matchPeers(d.peer, policy.Namespace, r.peers) {
			for _, port := range ports {
				rules = append(rules, fmt.Sprintf("%s %s %s return", subject, peer, port))
			}
		}
	}
	return rules
}

func rulesOf(policy *networkingv1.NetworkPolicy, d direction) (rules []rule) {
	if d.policyType == networkingv1.PolicyTypeIngress {
		for _, r := range policy.Spec.Ingress {
			rules = append(rules, rule{r.From, r.Ports})
		}
		return rules
	}
	for _, r := range policy.Spec.Egress {
		rules = append(rules, rule{r.To, r.Ports})
	}
	return rules
}

// matchPeers returns alternatives, one of which the address in field must match.
func (v view) matchPeers(field, namespace string, peers []networkingv1.NetworkPolicyPeer) []string {
	if len(peers) == 0 {
		return []string{""}
	}
	var matches []string
	var pods []pod
	for _, peer := range peers {
		if peer.IPBlock != nil {
			if match, ok := matchBlock(field, peer.IPBlock); ok {
				matches = append(matches, match)
			}
		} else if peer.NamespaceSelector != nil || peer.PodSelector != nil {
			pods = append(pods, v.selectPods(namespace, peer.NamespaceSelector, cmp.Or(peer.PodSelector, &metav1.LabelSelector{}))...)
		}
	}
	if len(pods) > 0 {
		matches = append(matches, field+" "+set(addresses(pods)))
	}
	return matches
}

// matchBlock is not ok for a block that holds no IPv4 address.
func matchBlock(field string, block *networkingv1.IPBlock) (match string, ok bool) {
	operator := ""
	for _, text := range append([]string{block.CIDR}, block.Except...) {
		// Old objects can have leading zeros, or bits set past the prefix.
		_, network, err := netutils.ParseCIDRSloppy(text)
		if err != nil || network.IP.To4() == nil {
			return "", false
		}
		match += fmt.Sprintf("%s %s%s ", field, operator, network)
		operator = "!= "
	}
	return match, true
}

// matchPorts returns alternatives, one of which a packet must match. A port's
// name means what each of the servers says it does.
func matchPorts(ports []networkingv1.NetworkPolicyPort, servers []pod) []string {
	if len(ports) == 0 {
		return []string{""}
	}
	var matches, named []string
	for _, want := range ports {
		protocol := ptr.Deref(want.Protocol, corev1.ProtocolTCP)
		number, ok := protocolNumber(protocol)
		switch {
		case !ok:
		case want.Port == nil:
			matches = append(matches, fmt.Sprintf("meta l4proto %d", number))
		case want.Port.Type == intstr.Int:
			first := want.Port.IntVal
			matches = append(matches, fmt.Sprintf("meta l4proto %d th dport >= %d th dport <= %d", number, first, ptr.Deref(want.EndPort, first)))
		default:
			for _, server := range servers {
				for _, has := range server.Ports {
					if has.Name == want.Port.StrVal && has.Protocol == protocol {
						named = append(named, fmt.Sprintf("%s . %d . %d", server.Address, number, has.Number))
					}
				}
			}
		}
	}
	if len(named) > 0 {
		matches = append(matches, "ip daddr . meta l4proto . th dport "+set(named))
	}
	return matches
}

func protocolNumber(protocol corev1.Protocol) (int, bool) {
	number, ok := map[corev1.Protocol]int{corev1.ProtocolTCP: 6, corev1.ProtocolUDP: 17, corev1.ProtocolSCTP: 132}[protocol]
	return number, ok
}

// selectPods returns the matching pods of the matching namespaces, or of home
// if there is no selector for namespaces.
func (v view) selectPods(home string, namespaces, pods *metav1.LabelSelector) []pod {
	inNamespace, isPod := selector(namespaces), selector(pods)
	var selected []pod
	for _, p := range v.pods {
		in := p.Namespace == home
		if namespaces != nil {
			namespaceLabels, known := v.namespaces[p.Namespace]
			in = known && inNamespace.Matches(namespaceLabels)
		}
		if in && isPod.Matches(p.Labels) {
			selected = append(selected, p)
		}
	}
	return selected
}

func selector(s *metav1.LabelSelector) labels.Selector {
	parsed, err := metav1.LabelSelectorAsSelector(s)
	if err != nil { // the apiserver stores no such selector
		return labels.Nothing()
	}
	return parsed
}

func addresses(pods []pod) (texts []string) {
	for _, p := range pods {
		texts = append(texts, p.Address.String())
	}
	return texts
}

func set(elements []string) string { return "{ " + strings.Join(distinct(elements), ", ") + " }" }

func distinct(texts []string) []string { return slices.Compact(slices.Sorted(slices.Values(texts))) }
