package controller

import (
	"context"

	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/metropolis/internal/ports"
)

func (a *agent) passOnMetrics(ctx context.Context) {
	for name, port := range map[string]int{"apiserver": ports.APIServer, "controller-manager": ports.ControllerManager, "scheduler": ports.Scheduler} {
		metrics.PassOn(ctx, metrics.Component{Name: name, URL: localURL(port) + "/metrics", Transport: a.http.Transport})
	}
}
