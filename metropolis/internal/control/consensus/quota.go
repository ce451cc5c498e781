package consensus

import (
	"cmp"
	"context"
	"os"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/control/snapshots"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// logReserve is room for the files of its log that etcd allocates ahead of their use.
const logReserve = 256 << 20

// MaxQuota returns the largest quota for which this node's state partition has room, or zero if it cannot tell.
func MaxQuota() int64 {
	partition, _, err := storage.Space(storage.StateDir)
	if err != nil {
		return 0
	}
	return config.MaxQuota(partition)
}

// fitQuota returns the quota that etcd is to start with. Any member that reaches its own stops the
// writes of all, so the smallest partition decides for the cluster.
func (m *Member) fitQuota(membership *storedv1.Membership, raised int64) (int64, error) {
	partition, _, err := storage.Space(storage.StateDir)
	if err != nil {
		return 0, err
	}
	quota, excess := chooseQuota(m.QuotaBytes, config.MaxQuota(partition), DatabaseSize(dataDir(m.ID)), raised, membership.ExcessQuotaBytes)
	if membership.ExcessQuotaBytes == nil || membership.GetExcessQuotaBytes() != excess {
		membership.ExcessQuotaBytes = &excess
		err = storage.Save(membershipFile, membership)
	}
	return quota, err
}

// chooseQuota keeps the setting within limit. A database that came larger, from a release with no limit
// or from a backup, keeps its size and some headroom. That is granted once, or each start would add more.
func chooseQuota(setting, limit, size, raised int64, granted *int64) (quota, excess int64) {
	switch {
	case !config.Crowded(size, limit):
	case granted == nil:
		excess = config.WithHeadroom(size)
	default:
		excess = *granted
	}
	quota = min(cmp.Or(setting, limit), max(limit, excess))
	if raised > limit {
		excess = max(excess, raised)
	}
	return max(quota, raised), excess
}

// MakeRoom gives up what is kept beside etcd, the least useful first, until a copy of so many bytes fits.
func MakeRoom(ctx context.Context, bytes int64) error {
	if _, free, err := storage.Space(storage.StateDir); err != nil || free >= bytes+logReserve {
		return err
	}
	if _, err := os.Stat(asideDir); err == nil {
		supervisor.Log(ctx).Info("erasing the damaged data that was set aside, to make room")
		if err := storage.RemoveTree(asideDir); err != nil {
			return err
		}
	}
	return snapshots.Store{Dir: snapshots.Dir}.MakeRoom(ctx, bytes+logReserve)
}
