package worker

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"

	certutil "k8s.io/client-go/util/cert"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/metropolis/internal/ports"
)

// passOnMetrics keeps no connection, so that none can outlive the agent's certificate.
func (w *Worker) passOnMetrics(ctx context.Context, agent credentials.Files) error {
	authority, err := certutil.NewPool(agent.KubeletServingCA)
	if err != nil {
		return fmt.Errorf("loading the kubelet's CA: %w", err)
	}
	transport := &http.Transport{DisableKeepAlives: true, TLSHandshakeTimeout: connectTimeout, TLSClientConfig: &tls.Config{
		RootCAs:              authority,
		GetClientCertificate: agent.ClientCertificate,
	}}
	kubelet := "https://" + ports.On(w.Address.String(), ports.Kubelet)
	urls := map[string]string{"kubelet": kubelet + "/metrics", "cadvisor": kubelet + "/metrics/cadvisor"}
	for name, url := range urls {
		metrics.PassOn(ctx, metrics.Component{Name: name, URL: url, Transport: transport})
	}
	return nil
}
