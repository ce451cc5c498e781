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
