package config

import "testing"

func TestQuotaFor(t *testing.T) {
	const mib = 1 << 20
	for _, c := range []struct{ size, quota, want int64 }{
		{10 * mib, 16 * mib, 16 * mib},
		{13 * mib, 16 * mib, 32 * mib},
		{60 * mib, 16 * mib, 128 * mib},
		{maxQuota, maxQuota / 4 * 3, maxQuota},
	} {
		if got := QuotaFor(c.size, c.quota); got != c.want {
			t.Errorf("QuotaFor(%d, %d) = %d, want %d", c.size, c.quota, got, c.want)
		}
	}
}

func TestAFullMemberHasRoomToRecover(t *testing.T) {
	// An eighth of the smallest partition is less than a third of what its log leaves.
	for partition := int64(1900 << 20); partition < 256<<30; partition += partition / 7 {
		if quota := MaxQuota(partition); 3*WithHeadroom(quota)+1<<30 > partition || CheckQuota(quota) != nil {
			t.Errorf("a partition of %d MiB allows a quota of %d MiB", partition>>20, quota>>20)
		}
	}
	// This is what ext4 leaves of the largest state partition.
	if quota := MaxQuota(15950 << 20); quota < Default().GetEtcd().GetQuotaBytes() {
		t.Errorf("no machine has room for the default quota, but only for %d MiB", quota>>20)
	}
}
