package loadbalancer

import (
	"context"
	"net/netip"
	"strings"

	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/floating"
	"metropolis.local/pkg/supervisor"
)

// An Announcer bids, for one worker, for each address that the worker can serve.
type Announcer struct {
	Client       kubernetes.Interface
	Namespace    string // where the ledger and the Leases are
	NodeID, Name string
	Address      netip.Addr
}

// Run bids until ctx ends, and then hands over the addresses that it holds.
func (a Announcer) Run(ctx context.Context) error {
	m := &mirrors{client: a.Client}
	defer m.Close()
	if err := m.follow(ctx, a.Namespace); err != nil {
		return err
	}
	bids := map[netip.Addr]*supervisor.Child{}
	return m.Reconcile(ctx, func() error {
		wanted, err := a.wanted(ctx, m)
		if err != nil {
			return err
		}
		for address, bid := range bids {
			if !wanted[address] {
				bid.Stop()
				delete(bids, address)
			}
		}
		for address := range wanted {
			if bids[address] == nil {
				// Dots separate the parts of a service's path.
				bids[address] = supervisor.Start(ctx, strings.ReplaceAll(address.String(), ".", "-"), floating.Address{
					IP:          address,
					NodeAddress: a.Address,
					Leases:      a.Client.CoordinationV1().Leases(a.Namespace),
					LeaseName:   leasePrefix + address.String(),
					Holder:      a.NodeID,
				}.Run)
			}
		}
		return nil
	})
}

func (a Announcer) wanted(ctx context.Context, m *mirrors) (map[netip.Addr]bool, error) {
	wanted, given := map[netip.Addr]bool{}, m.ledger()
	for _, s := range m.services() {
		address, ok := given.address(s)
		if !ok {
			continue
		}
		serves, err := m.serves(ctx, a.Name, s)
		if err != nil {
			return nil, err
		}
		if serves {
			wanted[address] = true
		}
	}
	return wanted, nil
}
