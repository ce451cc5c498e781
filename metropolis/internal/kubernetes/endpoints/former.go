package endpoints

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
)

// RemovalTime is how long a former worker should leave its pods running, for RemoveFormer to reach every node.
const RemovalTime = time.Second + propagation

// RemoveFormer takes the pods of a node that is no longer a worker out of their Services. A drain leaves
// those of DaemonSets, and Kubernetes would take a minute to collect them.
func RemoveFormer(ctx context.Context, client kubernetes.Interface, node string) error {
	pods, err := podsOn(ctx, client, node)
	if err != nil {
		return err
	}
	return eachPod(pods, func(pod *corev1.Pod) error {
		if !isReady(pod) {
			return nil
		}
		return markUnready(ctx, client, pod, "NodeRemoved", "The pod's node is no longer a worker.")
	})
}
