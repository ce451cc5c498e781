package loadbalancer

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"google.golang.org/protobuf/proto"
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
	next, given := &storedv1.Addresses{Excluded: m.excludedNodes()}, m.ledger()
	byIP := map[netip.Addr]*storedv1.Address{}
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
		if byIP[ip] == nil {
			byIP[ip] = &storedv1.Address{Ip: announce.Pack(ip)}
			next.Addresses = append(next.Addresses, byIP[ip])
		}
		if !isLocal(s) {
			continue
		}
		if ready == nil {
			var err error
			if ready, err = m.readyNodes(ctx); err != nil {
				return nil, err
			}
		}
		// Those that share an address select the same pods, though their slices change one by one.
		workers := slices.Concat(byIP[ip].GetWorkers(), ready[s.Namespace+"/"+s.Name])
		byIP[ip].Restricted, byIP[ip].Workers = true, slices.Compact(slices.Sorted(slices.Values(workers)))
	}
	slices.SortFunc(next.Addresses, func(a, b *storedv1.Address) int { return cmp.Compare(a.GetIp(), b.GetIp()) })
	return next, nil
}
