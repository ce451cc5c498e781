package roleserver

import (
	"context"

	"go.uber.org/zap"

	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// Run follows the node's assignment until ctx ends. Once Halting is set, it lets the pods finish
// while the control plane still runs. Then it stops that, which hands over any lead, and is done.
//
// The roles start anew in each epoch, since what they have cached may never have happened in it.
func (r *Roleserver) Run(ctx context.Context) error {
	epochOf := func(backends *pb.Backends) (uint64, bool) { return max(1, backends.GetPosition().GetEpoch()), true }
	var last uint64
	return supervisor.While(&r.Uplink.Backends, epochOf, func(ctx context.Context, epoch uint64) error {
		if last != 0 && last != epoch {
			supervisor.Log(ctx).Warn("the cluster was restored or recovered, so the roles start anew", zap.Uint64("epoch", epoch))
		}
		last = epoch
		if a := r.Uplink.Assignment.Get(); before(epoch, a) && a.GetWatched().GetNode().GetSeat() != nil {
			supervisor.Log(ctx).Warn("the cluster was rebuilt without this member, so its etcd and controller have stopped", zap.Uint64("epoch", epoch))
		}
		return r.run(ctx, epoch)
	})(ctx)
}

// since returns the key of a control role, which no assignment from before epoch can give. So a
// member stops as soon as it hears of the new members, whether or not it can reach them.
func since[K any](epoch uint64, key func(*storedv1.Assignment) (K, bool)) func(*storedv1.Assignment) (K, bool) {
	return func(a *storedv1.Assignment) (K, bool) {
		k, run := key(a)
		return k, run && !before(epoch, a)
	}
}

func before(epoch uint64, a *storedv1.Assignment) bool {
	position := a.GetWatched().GetPosition()
	return position != nil && position.GetEpoch() < epoch
}
