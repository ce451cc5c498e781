package worker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/kubernetes/endpoints"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
)

// Remains reports whether a worker has run on this boot and has not been torn down since.
func Remains() bool { return exists(runDir) }

// Teardown is the service that ends what [Worker.Run] leaves running, and must
// not run beside it. It stops the pods within their grace periods, then removes
// their processes, mounts, links, rules, cgroups and leases.
//
// It deletes nothing durable: images, logs and the contents of volumes stay.
// It fails while a volume is busy, and can be run again from any point.
func Teardown(ctx context.Context) error {
	if !Remains() {
		return nil
	}
	// containerd's configuration is there for as long as it may have pods.
	if exists(containerdConfigFile) {
		if err := removePods(ctx); err != nil {
			return err
		}
		if err := os.Remove(containerdConfigFile); err != nil {
			return err
		}
	}
	if err := sweep(); err != nil {
		return err
	}
	// runDir goes last, since it is the record that there is work to do.
	for _, path := range []string{cniConfigFile, builtin.CNIResults, containerdState, nriDir, netnsDir, runDir} {
		if err := storage.RemoveTree(path); err != nil {
			return err
		}
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// removePods removes all pods at once, with a containerd of its own.
func removePods(ctx context.Context) error {
	containerd := supervisor.Start(ctx, "containerd", new(Worker).runContainerd)
	defer containerd.Stop()
	if err := containerd.Ready(ctx); err != nil {
		return err
	}
	return withCRI(func(runtime cri.RuntimeServiceClient) error {
		pods, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
		if err != nil {
			return fmt.Errorf("listing pods: %w", err)
		}
		supervisor.Note(ctx, "stopping pods")
		if slices.ContainsFunc(pods.GetItems(), func(pod *cri.PodSandbox) bool { return pod.GetState() == cri.PodSandboxState_SANDBOX_READY }) {
			// The worker can no longer ask the API whether they have left their Services.
			select {
			case <-time.After(endpoints.RemovalTime):
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		var removals errgroup.Group
		for _, pod := range pods.GetItems() {
			removals.Go(func() error {
				if err := removePod(ctx, runtime, pod.GetId()); err != nil {
					return fmt.Errorf("removing pod %s/%s: %w", pod.GetMetadata().GetNamespace(), pod.GetMetadata().GetName(), err)
				}
				return nil
			})
		}
		return removals.Wait()
	})
}

// removePod stops the containers first, because stopping a sandbox kills them outright.
func removePod(ctx context.Context, runtime cri.RuntimeServiceClient, id string) error {
	if err := stopContainers(ctx, runtime, &cri.ContainerFilter{PodSandboxId: id}, math.MaxInt64); err != nil {
		return err
	}
	if _, err := runtime.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: id}); err != nil {
		return err
	}
	_, err := runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: id})
	return err
}
