package worker

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	componentv1 "k8s.io/component-base/config/v1alpha1"
	proxyv1 "k8s.io/kube-proxy/config/v1alpha1"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
	"metropolis.local/pkg/supervisor"
)

const (
	kubeProxyConfigFile  = runDir + "/kube-proxy.json"
	kubeProxyHealthPort  = 10256
	kubeProxyMetricsPort = 10249
)

func (w *Worker) kubeProxy(client credentials.Files) supervisor.Service {
	return func(ctx context.Context) error {
		kubeconfig, err := client.Kubeconfig(apiURL())
		if err != nil {
			return err
		}
		if err := writeJSON(kubeProxyConfigFile, w.kubeProxyConfig(kubeconfig)); err != nil {
			return err
		}
		p := component("kube-proxy", "--config="+kubeProxyConfigFile)
		p.Parse, p.Ready = supervisor.ParseKlog, healthz(kubeProxyHealthPort)
		return p.Run(ctx)
	}
}

func (w *Worker) kubeProxyConfig(kubeconfig string) *proxyv1.KubeProxyConfiguration {
	return &proxyv1.KubeProxyConfiguration{
		TypeMeta: metav1.TypeMeta{APIVersion: proxyv1.SchemeGroupVersion.String(), Kind: "KubeProxyConfiguration"},

		ClientConnection:   componentv1.ClientConnectionConfiguration{Kubeconfig: kubeconfig},
		HostnameOverride:   w.Name,
		BindAddress:        w.Address.String(),
		HealthzBindAddress: hostPort(localhost, kubeProxyHealthPort),
		MetricsBindAddress: hostPort(localhost, kubeProxyMetricsPort),

		Mode:              "nftables",
		NodePortAddresses: []string{"primary"},
		DetectLocalMode:   "ClusterCIDR",
		ClusterCIDR:       w.Settings.GetNetwork().GetPodCidr(),
		// The table's size is one for the whole kernel, which a local node shares.
		Conntrack: proxyv1.KubeProxyConntrackConfiguration{MaxPerCore: new(int32(0))},
	}
}
