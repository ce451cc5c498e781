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

// QuotaFor doubles a quota until so many bytes do not crowd it, or it can grow no more.
func QuotaFor(size, quota int64) int64 {
	for quota = max(quota, minQuota); Crowded(size, quota) && quota < maxQuota; {
		quota = min(2*quota, maxQuota)
	}
	return quota
}
