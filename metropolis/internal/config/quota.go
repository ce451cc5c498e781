package config

// ParseQuota reads a value of etcd.quota.
func ParseQuota(text string) (int64, error) {
	quota, err := parseSize(text)
	if err != nil {
		return 0, err
	}
	return quota, CheckQuota(quota)
}

// CheckQuota says why etcd.quota cannot be so many bytes.
func CheckQuota(quota int64) error {
	return at("etcd.quota", checkBetween(quota, minQuota, maxQuota, formatSize))
}

// Crowded reports whether so many bytes are near enough to etcd's quota that room should be made.
func Crowded(size, quota int64) bool { return size >= quota/5*4 }

// HasRoom reports whether a database of so many bytes would take writes for a while. etcd raises its
// alarm for the write that does not fit, so a full one is a little under its quota.
func HasRoom(size, quota int64) bool { return size < quota/10*9 }

// QuotaFor doubles a quota until so many bytes do not crowd it, or it can grow no more.
func QuotaFor(size, quota int64) int64 {
	for quota = max(quota, minQuota); Crowded(size, quota) && quota < maxQuota; {
		quota = min(2*quota, maxQuota)
	}
	return quota
}

// MaxQuota is the largest etcd.quota for a state partition of so many bytes. A recovery holds three
// copies of the database, each WithHeadroom, and etcd's log and the node's files take a GiB.
func MaxQuota(partition int64) int64 {
	fits := max((partition-1<<30)/3, partition/8) / 6 * 5
	return min(max(fits&^(1<<20-1), minQuota), maxQuota)
}

// WithHeadroom is a quota under which a database of so many bytes takes the writes that shrink it.
func WithHeadroom(size int64) int64 { return size / 5 * 6 }
