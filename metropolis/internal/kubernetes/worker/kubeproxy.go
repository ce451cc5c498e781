package worker

import (
	"context"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
	"metropolis.local/metropolis/internal/machine"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/supervisor"
)

const (
	kubeProxyTable       = "kube-proxy"
	kubeProxyHealthPort  = 10256
	kubeProxyMetricsPort = 10249
)

func (w *Worker) kubeProxy(client credentials.Files) supervisor.Service {
	return func(ctx context.Context) error {
		if w.Settings.GetBuiltins().GetDisableKubeProxy() {
			return deleteTables(kubeProxyTable) // Stale rules would shadow its successor's.
		}
		kubeconfig, err := client.Kubeconfig(apiURL())
		if err != nil {
			return err
		}
		p := component(append(w.kubeProxyArgs(kubeconfig), w.Settings.GetExtraArgs().GetKubeProxy()...)...)
		p.Parse, p.Ready = supervisor.ParseKlog, healthz(kubeProxyHealthPort)
		return p.Run(ctx)
	}
}

// kubeProxyArgs are flags, since with a configuration file kube-proxy would ignore the extra ones.
func (w *Worker) kubeProxyArgs(kubeconfig string) []string {
	args := []string{
		"kube-proxy",
		"--kubeconfig=" + kubeconfig,
		"--hostname-override=" + w.Name,
		"--bind-address=" + w.Address.String(),
		"--healthz-bind-address=" + ports.On(localhost, kubeProxyHealthPort),
		"--metrics-bind-address=" + ports.On(localhost, kubeProxyMetricsPort),

		"--proxy-mode=nftables",
		"--detect-local-mode=ClusterCIDR",
		"--cluster-cidr=" + w.Settings.GetNetwork().GetPodCidr(),
	}
	if !machine.OnMetal() {
		// The table's size is one for the whole kernel, which a local node shares.
		args = append(args, "--conntrack-max-per-core=0")
	}
	return args
}
