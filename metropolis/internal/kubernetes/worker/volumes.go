package worker

import (
	"context"

	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/volumes"
	"metropolis.local/pkg/supervisor"
)

// volumes writes as the kubelet, which Kubernetes confines to its own Node.
func (w *Worker) volumes(ids identities) supervisor.Service {
	return func(ctx context.Context) error {
		agent, err := kubernetes.NewForConfig(ids.agent.RESTConfig(apiURL()))
		if err != nil {
			return err
		}
		kubelet, err := kubernetes.NewForConfig(ids.kubeletClient.RESTConfig(apiURL()))
		if err != nil {
			return err
		}
		return volumes.Plugin{NodeID: w.NodeID, Name: w.Name, Volumes: agent, Node: kubelet}.Run(ctx)
	}
}
