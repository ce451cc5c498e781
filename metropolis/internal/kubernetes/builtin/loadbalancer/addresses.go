package loadbalancer

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/network/announce"
	"metropolis.local/pkg/event"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// FollowAddresses keeps addresses equal to those that the workers are to announce, until ctx ends.
// The ledger is in namespace.
func FollowAddresses(ctx context.Context, client kubernetes.Interface, namespace string, addresses *event.Value[*storedv1.Addresses]) error {
	m := &caches{client: client}
	defer m.Close()
	if err := m.follow(ctx, namespace); err != nil {
		return err
	}
	return m.Reconcile(ctx, func() error {
		next, err := m.addresses(ctx, addresses.Get())
		if err == nil && !proto.Equal(next, addresses.Get()) {
			addresses.Set(next)
		}
		return err
	})
}

func (m *caches) addresses(ctx context.Context, before *storedv1.Addresses) (*storedv1.Addresses, error) {
	known := map[uint32]bool{}
	for _, address := range before.GetAddresses() {
		known[address.GetIp()] = true
	}
	next, given := &storedv1.Addresses{}, m.ledger()
	var ready map[string][]string
	for _, s := range m.services() {
		ip, ok := given.address(s)
		// If the ledger is deleted, a Service still shows its address, and the next ledger gives it the same.
		if shown := shown(s); !ok && ours(s) && len(shown) == 1 && shown[0].Is4() {
			ip, ok = shown[0], known[announce.Pack(shown[0])]
		}
		if !ok || !ip.Is4() {
			continue
		}
		address := &storedv1.Address{Ip: announce.Pack(ip), Restricted: s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal}
		if address.GetRestricted() {
			if ready == nil {
				var err error
				if ready, err = m.readyNodes(ctx); err != nil {
					return nil, err
				}
			}
			address.Workers = ready[s.Namespace+"/"+s.Name]
		}
		next.Addresses = append(next.Addresses, address)
	}
	slices.SortFunc(next.Addresses, func(a, b *storedv1.Address) int { return cmp.Compare(a.GetIp(), b.GetIp()) })
	return next, nil
}
