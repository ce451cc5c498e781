package worker

import (
	"context"

	"metropolis.local/metropolis/internal/kubernetes/builtin/volumes"
)

// volumes writes as the kubelet, which Kubernetes confines to its own Node.
func (s *session) volumes(ctx context.Context, w *Worker) error {
	// With the feature off, the volumes that exist must still mount and unmount.
	if w.Settings.GetBuiltins().GetDisableVolumes() && !volumes.Exist() {
		return nil
	}
	agent, kubelet, err := s.issued.Get().clients()
	if err != nil {
		return err
	}
	return volumes.Plugin{NodeID: w.NodeID, Name: w.Name, Volumes: agent, Node: kubelet}.Run(ctx)
}
