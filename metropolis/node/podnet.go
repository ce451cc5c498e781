package node

import (
	"context"
	"errors"
	"net/netip"

	"metropolis.local/metropolis/internal/network/mesh"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

type ranges struct{ node, cluster netip.Prefix }

// podRanges holds while the node has a pod range: from its approval to its deletion. It never
// does where another pod network takes the place of the mesh.
func podRanges(a *storedv1.Assignment) (ranges, bool) {
	node, nodeErr := netip.ParsePrefix(a.GetWatched().GetNode().GetPodCidr())
	cluster, clusterErr := netip.ParsePrefix(a.GetWatched().GetSettings().GetNetwork().GetPodCidr())
	return ranges{node, cluster}, nodeErr == nil && clusterErr == nil && !a.GetWatched().GetSettings().GetBuiltins().GetDisablePodNetwork()
}

// podnet leaves the kernel's link carrying traffic when it stops, but for two causes. A deleted node is to
// leave the mesh. And WireGuard refuses a handshake that is dated before the last, so after a leap it must forget that.
func (n *node) podnet(ctx context.Context, r ranges) error {
	return n.afterEachLeap(func(ctx context.Context) error {
		leaps := n.machine.Leaps.Get()
		err := n.uplink.AtEachAddress(ctx, func(ctx context.Context, address netip.Addr) error {
			m := &mesh.Mesh{
				NodeID:      n.credentials.ID(),
				NodeKey:     n.credentials.Key,
				Address:     address,
				PodCIDR:     r.node,
				ClusterCIDR: r.cluster,
				Peers:       &n.peers.Peers,
			}
			return m.Run(ctx)
		})
		if n.machine.Leaps.Get() != leaps || n.uplink.Assignment.Get().GetDeleted() {
			return errors.Join(err, mesh.Reset())
		}
		return err
	})(ctx)
}
