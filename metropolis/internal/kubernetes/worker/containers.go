package worker

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// The kubelet notes a pod's grace period, in seconds, on each of its containers.
	graceAnnotation = "io.kubernetes.pod.terminationGracePeriod"
	defaultGrace    = 30
)

// stopPods stops all containers at once. It removes none, so that the next boot's kubelet finds
// how they ended.
func stopPods(ctx context.Context, maxGrace time.Duration) error {
	return withCRI(func(runtime cri.RuntimeServiceClient) error {
		if err := stopContainers(ctx, runtime, nil, int64(maxGrace/time.Second)); err != nil {
			return err
		}
		var stops errgroup.Group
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

// stopContainers stops those that filter picks, all at once. Each gets its pod's grace period, up to maxSeconds.
func stopContainers(ctx context.Context, runtime cri.RuntimeServiceClient, filter *cri.ContainerFilter, maxSeconds int64) error {
	containers, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: filter})
	if err != nil {
		return fmt.Errorf("listing containers: %w", err)
	}
	var stops errgroup.Group
	for _, c := range containers.GetContainers() {
		stops.Go(func() error {
			_, err := runtime.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.GetId(), Timeout: min(graceSeconds(c), maxSeconds)})
			return err
		})
	}
	if err := stops.Wait(); err != nil {
		return fmt.Errorf("stopping containers: %w", err)
	}
	return nil
}

func graceSeconds(c *cri.Container) int64 {
	seconds, err := strconv.ParseInt(c.GetAnnotations()[graceAnnotation], 10, 64)
	if err != nil {
		return defaultGrace
	}
	return seconds
}
