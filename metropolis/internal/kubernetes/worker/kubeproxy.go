package worker

import (
	"context"
	"net/http"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/system/pid1"
	"metropolis.local/pkg/supervisor"
)

const kubeProxyTable = "kube-proxy"

func (s *session) runKubeProxy(ctx context.Context, w *Worker) error {
	if w.Settings.GetBuiltins().GetDisableKubeProxy() {
		return nft.Delete(kubeProxyTable) // Stale rules would shadow its successor's.
	}
	// An unanswered SYN is otherwise remembered for two minutes. Its repeats, and any connection that reuses
	// its port, would go to the same endpoint long after that had been found dead.
	if err := os.WriteFile("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_syn_sent", []byte("3"), 0o600); err != nil {
		return err
	}
	kubeconfig, err := s.issued.Get().kubeProxy.Kubeconfig(apiURL())
	if err != nil {
		return err
	}
	metrics.PassOn(ctx, metrics.Component{
		Name:      "kube-proxy",
		URL:       "http://" + ports.On(localhost, ports.KubeProxyMetrics) + "/metrics",
		Transport: &http.Transport{DisableKeepAlives: true},
	})
	p := component(append(w.kubeProxyArgs(kubeconfig), config.UsableFlags("kube-proxy", w.Settings.GetExtraArgs().GetKubeProxy(), supervisor.Log(ctx))...)...)
	// Its /healthz also fails while the Node is being deleted.
	p.Parse, p.Ready = supervisor.ParseKlog, httpProbe(ports.KubeProxyHealth, "/livez")
	return p.Run(ctx)
}

// awaitServiceRules returns once kube-proxy has synced in this boot. Its health does not tell.
func awaitServiceRules(ctx context.Context) error {
	supervisor.WaitingFor(ctx, "kube-proxy's rules")
	defer supervisor.Note(ctx, "")
	return wait.PollUntilContextCancel(ctx, 250*time.Millisecond, true, func(context.Context) (bool, error) { return nft.Exists(kubeProxyTable) })
}

// kubeProxyArgs are flags, since with a configuration file kube-proxy would ignore the extra ones.
func (w *Worker) kubeProxyArgs(kubeconfig string) []string {
	args := []string{
		"kube-proxy",
		"--kubeconfig=" + kubeconfig,
		"--hostname-override=" + w.Name,
		"--bind-address=" + w.Address.String(),
		"--healthz-bind-address=" + ports.On(localhost, ports.KubeProxyHealth),
		"--metrics-bind-address=" + ports.On(localhost, ports.KubeProxyMetrics),

		"--proxy-mode=nftables",
		"--detect-local-mode=ClusterCIDR",
		"--cluster-cidr=" + w.Settings.GetNetwork().GetPodCidr(),
	}
	if !pid1.Current().OwnsKernel() {
		// The table's size is one for the whole kernel, which a local node shares.
		args = append(args, "--conntrack-max-per-core=0")
	}
	return args
}
