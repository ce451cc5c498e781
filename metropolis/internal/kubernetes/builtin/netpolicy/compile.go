package netpolicy

import (
	"fmt"
	"hash/crc32"
	"maps"
	"reflect"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
)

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
	chain         string
	subject, peer string
}

// A rule is an ingress or an egress rule.
type rule struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

func directions() [2]direction {
	return [2]direction{
		{networkingv1.PolicyTypeEgress, "from_pod", "ip saddr", "ip daddr"},
		{networkingv1.PolicyTypeIngress, "to_pod", "ip daddr", "ip saddr"},
	}
}

// A share is what one policy adds in one direction.
type share struct {
	allowed  []string // rules
	isolated []string // addresses
}

// A compiler remembers each policy's shares for as long as the pods stay as they are. The zero value is ready.
type compiler struct {
	world  view // without policies
	shares map[*networkingv1.NetworkPolicy][2]share
}

// compile returns the rules for a view. Only addresses, numbers and link names reach them, and equal
// views give equal rules. A policy that has changed must be a new object.
//
// Only forwarded packets are judged, after Services have been translated: a pod and its own node can always talk.
func (c *compiler) compile(v view) ruleset {
	policies, known := v.policies, c.shares
	if v.policies = nil; !reflect.DeepEqual(v, c.world) {
		known = nil
	}
	c.world, c.shares = v, make(map[*networkingv1.NetworkPolicy][2]share, len(policies))
	nearby := view{namespaces: v.namespaces}
	nearby.pods, _ = v.split(v.pods)
	for _, policy := range policies {
		shares, ok := known[policy]
		for i, d := range directions() {
			if !ok && slices.Contains(policy.Spec.PolicyTypes, d.policyType) {
				shares[i] = v.shareOf(policy, d, nearby)
			}
		}
		c.shares[policy] = shares
	}

	rules := ruleset{chains: map[string][]string{}}
	for _, l := range v.links {
		rules.admitted = append(rules.admitted, fmt.Sprintf("%q", l.name))
	}
	for i, d := range directions() {
		isolated, buckets := map[string]bool{}, map[string][]string{}
		for policy, shares := range c.shares {
			for _, address := range shares[i].isolated {
				isolated[address] = true
			}
			if allowed := shares[i].allowed; len(allowed) > 0 {
				name := bucketOf(policy, d)
				buckets[name] = append(buckets[name], allowed...)
			}
		}
		hooked := v.preamble(i)
		if len(isolated) > 0 {
			hooked = append(hooked, d.subject+" != "+set(slices.Collect(maps.Keys(isolated)))+" accept")
			for _, name := range slices.Sorted(maps.Keys(buckets)) {
				hooked, rules.chains[name] = append(hooked, "jump "+name), distinct(buckets[name])
			}
			hooked = append(hooked, "drop")
		}
		rules.chains[d.chain] = hooked
	}
	return rules
}

// bucketOf returns the chain that has a policy's rules. A change rewrites only its own.
func bucketOf(policy *networkingv1.NetworkPolicy, d direction) string {
	const buckets = 64
	return fmt.Sprintf("%s_%d", d.chain, crc32.ChecksumIEEE([]byte(policy.Namespace+"/"+policy.Name))%buckets)
}

// preamble begins the chain of a direction. Each has a hook of its own, so that to accept a packet ends only that one.
func (v view) preamble(position int) []string {
	rules := []string{
		fmt.Sprintf("type filter hook forward priority %d; policy accept;", position),
		`iifname != "veth*" oifname != "veth*" accept`,
	}
	if len(v.links) == 0 {
		return append(rules, "drop")
	}
	var ends, loops []string
	for _, l := range v.links {
		ends = append(ends, fmt.Sprintf("%q . %s", l.name, l.address))
		loops = append(loops, fmt.Sprintf("%s . %[1]s", l.address))
	}
	return append(rules,
		`iifname "veth*" iifname . ip saddr != `+set(ends)+` drop`,
		`oifname "veth*" oifname . ip daddr != `+set(ends)+` drop`,
		`ct state established,related accept`,
		`ip saddr . ip daddr `+set(loops)+` accept`,
	)
}

// shareOf takes nearby to be v with this node's pods alone.
func (v view) shareOf(policy *networkingv1.NetworkPolicy, d direction, nearby view) share {
	subjects := v.selectPods(policy.Namespace, nil, &policy.Spec.PodSelector)
	s := share{isolated: addresses(subjects)}
	for _, l := range v.strangers {
		if l.namespace == policy.Namespace {
			s.isolated = append(s.isolated, l.address.String())
		}
	}
	// Each packet has a pod of this node at one end, so another node's pods
	// need rules for this node's alone. That keeps the sets small.
	here, elsewhere := v.split(subjects)
	s.allowed = slices.Concat(v.allow(d, policy, here), nearby.allow(d, policy, elsewhere))
	return s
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
				rules = append(rules, fmt.Sprintf("%s %s %s accept", subject, peer, port))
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
