package loadbalancer

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

// A nodeCache follows the workers, from when a Service first needs it.
type nodeCache struct {
	*caches
	nodes func() []*corev1.Node
}

func (m *nodeCache) start(ctx context.Context) (err error) {
	if m.nodes == nil {
		m.nodes, err = informercache.Follow(ctx, &m.Group, coreinformers.NewNodeInformer(m.client, 0, nil), func(n *corev1.Node) {
			n.Status = corev1.NodeStatus{Addresses: n.Status.Addresses, Conditions: n.Status.Conditions}
		})
	}
	return err
}

// addresses returns those of all workers.
func (m *nodeCache) addresses() (all []netip.Addr) {
	for _, node := range m.nodes() {
		all = append(all, addressesOf(node)...)
	}
	return all
}

// excluded returns the names of the workers that load balancers must leave out, in order and with spaces between.
func (m *nodeCache) excluded() string {
	var names []string
	for _, node := range m.nodes() {
		if isExcluded(node) {
			names = append(names, node.Name)
		}
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}

// isExcluded goes by the label alone, whatever its value, as Kubernetes' service controller does.
func isExcluded(node *corev1.Node) bool {
	return metav1.HasLabel(node.ObjectMeta, corev1.LabelNodeExcludeBalancers)
}

// serving returns, in order, the addresses of the workers that can serve s.
func (m *nodeCache) serving(ctx context.Context, s *corev1.Service) ([]netip.Addr, error) {
	local := isLocal(s)
	var withEndpoints []string
	if local {
		all, err := m.readyNodes(ctx)
		if err != nil {
			return nil, err
		}
		withEndpoints = all[s.Namespace+"/"+s.Name]
	}
	var addresses []netip.Addr
	for _, node := range m.nodes() {
		ready := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		})
		if ready && !isExcluded(node) && (!local || slices.Contains(withEndpoints, node.Name)) {
			addresses = append(addresses, addressesOf(node)...)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses), nil
}

func addressesOf(node *corev1.Node) (addresses []netip.Addr) {
	for _, a := range node.Status.Addresses {
		if address, err := netip.ParseAddr(a.Address); err == nil && a.Type == corev1.NodeInternalIP {
			addresses = append(addresses, address)
		}
	}
	return addresses
}
