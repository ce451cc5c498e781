package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/pkg/supervisor"
)

// MaxHaltGrace bounds a pod's grace period when its node goes down.
const MaxHaltGrace = 2 * time.Minute

// stopPods stops all containers at once. It removes none, so that the next boot's kubelet finds
// how they ended.
func stopPods(ctx context.Context) error {
	supervisor.Note(ctx, "waiting for pods to stop")
	return withCRI(func(runtime cri.RuntimeServiceClient) error {
		containers, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{})
		if err != nil {
			return fmt.Errorf("listing containers: %w", err)
		}
		var stops errgroup.Group
		for _, c := range containers.GetContainers() {
			stops.Go(func() error {
				grace := min(graceSeconds(c), int64(MaxHaltGrace/time.Second))
				_, err := runtime.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.GetId(), Timeout: grace})
				return err
			})
		}
		if err := stops.Wait(); err != nil {
			return fmt.Errorf("stopping containers: %w", err)
		}
		pods, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
		for _, pod := range pods.GetItems() {
			stops.Go(func() error {
				_, err := runtime.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: pod.GetId()})
				return err
			})
		}
		return errors.Join(err, stops.Wait())
	})
}
