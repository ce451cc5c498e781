package credentials

import (
	"context"
	"crypto/tls"
	"os"

	"metropolis.local/metropolis/internal/metrics"
)

// measure reads the file, since that is what the component uses.
func (k *keeper) measure(_ context.Context, page metrics.Page) {
	info, statErr := os.Stat(k.files.Pair)
	pair, loadErr := tls.LoadX509KeyPair(k.files.Pair, k.files.Pair)
	if statErr != nil || loadErr != nil {
		return // The role is being cleared away.
	}
	page.Gauge("metropolis_certificate_renewed_timestamp_seconds", "When a Kubernetes certificate was last issued.",
		float64(info.ModTime().Unix()), "certificate", k.name)
	page.Gauge("metropolis_certificate_expiry_timestamp_seconds", "When a Kubernetes certificate expires.",
		float64(pair.Leaf.NotAfter.Unix()), "certificate", k.name)
}
