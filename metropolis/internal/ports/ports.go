// Package ports lists the ports of a node. They are fixed, so that an IP address is all that anyone
// needs to know to reach it.
package ports

// Other machines can reach these, which authenticate their callers.
const (
	EtcdPeer   = 7834
	Curator    = 7835
	Management = 7837
	WireGuard  = 7838 // UDP
	Announce   = 7839 // UDP
	Metrics    = 7840
	APIServer  = 6443
	Kubelet    = 10250
)

// These serve only the node and its pods.
const (
	DNS          = 53
	CuratorProxy = 7836
	APIProxy     = 6445
)

// Kubernetes' components have upstream's ports for probes and metrics, on localhost only.
const (
	KubeletHealth     = 10248
	KubeProxyMetrics  = 10249
	KubeProxyHealth   = 10256
	ControllerManager = 10257
	Scheduler         = 10259
)

// OnLoopback lists the ports that a node calls on itself.
func OnLoopback() []int {
	return []int{CuratorProxy, APIProxy, APIServer, KubeletHealth, KubeProxyMetrics, KubeProxyHealth, ControllerManager, Scheduler}
}
