package worker

import (
	"context"
	"fmt"
	"net/netip"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/supervisor"
)

const redirectTable = "metropolis-apiproxy"

// redirect sends the `kubernetes` Service to the apiproxy, which leaves a silent
// apiserver in seconds. While it is stopped, kube-proxy's own rules apply.
func (w *Worker) redirect(ctx context.Context) error {
	service := netip.AddrPortFrom(config.ServiceIP(w.Settings, 1), 443)
	if err := nft.Redirect(ctx, redirectTable, "tcp", service, netip.AddrPortFrom(w.gateway(), ports.APIProxy)); err != nil {
		return fmt.Errorf("redirecting %s to the apiproxy: %w", service, err)
	}
	supervisor.Healthy(ctx)
	<-ctx.Done()
	return nft.Delete(redirectTable)
}
