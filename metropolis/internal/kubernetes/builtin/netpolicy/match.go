package netpolicy

import (
	"cmp"
	"fmt"
	"net/netip"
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

// matchPeers returns alternatives, one of which the address in field must match.
func (v view) matchPeers(field, namespace string, peers []networkingv1.NetworkPolicyPeer) []string {
	if len(peers) == 0 {
		return []string{""}
	}
	var matches []string
	var wanted []netip.Prefix
	for _, peer := range peers {
		switch block := peer.IPBlock; {
		case block != nil && len(block.Except) == 0:
			wanted = append(wanted, networks(block.CIDR)...)
		case block != nil:
			// A block's exceptions are of its own family.
			if whole, except := networks(block.CIDR), networks(block.Except...); len(whole) == 1 && len(except) == len(block.Except) {
				matches = append(matches, fmt.Sprintf("%s %s %[1]s != %[3]s", field, whole[0], networkSet(except)))
			}
		case peer.NamespaceSelector != nil || peer.PodSelector != nil:
			for _, p := range v.selectPods(namespace, peer.NamespaceSelector, cmp.Or(peer.PodSelector, &metav1.LabelSelector{})) {
				wanted = append(wanted, netip.PrefixFrom(p.Address, p.Address.BitLen()))
			}
		}
	}
	if len(wanted) > 0 {
		matches = append(matches, field+" "+networkSet(wanted))
	}
	return matches
}

// networks returns those of the CIDRs that hold IPv4 addresses.
func networks(cidrs ...string) (found []netip.Prefix) {
	for _, text := range cidrs {
		// Old objects can have leading zeros, or bits set past the prefix.
		if _, network, err := netutils.ParseCIDRSloppy(text); err == nil && network.IP.To4() != nil {
			if prefix, err := netip.ParsePrefix(network.String()); err == nil {
				found = append(found, prefix)
			}
		}
	}
	return found
}

// networkSet leaves out each network that is within another, since the kernel takes none that overlap.
func networkSet(all []netip.Prefix) string {
	slices.SortFunc(all, func(a, b netip.Prefix) int { return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits()) })
	var texts []string
	var last netip.Prefix
	for _, network := range all {
		if !last.Contains(network.Addr()) {
			last, texts = network, append(texts, strings.TrimSuffix(network.String(), "/32"))
		}
	}
	return set(texts)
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
