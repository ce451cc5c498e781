package worker

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/opencontainers/go-digest"
	"go.uber.org/zap"

	"metropolis.local/pkg/supervisor"
)

const (
	imageDir     = "/usr/share/metropolis/images"
	criNamespace = "k8s.io"

	// archiveLabel is the digest of the archive that an image came from.
	archiveLabel = "metropolis.local/archive"
	// The kubelet never collects an image with pinnedLabel, even under disk pressure.
	pinnedLabel = "io.cri-containerd.pinned"
)

// importImages makes the built-in images ready to run, so that a pod needs no registry.
func importImages(ctx context.Context) error {
	archives, err := filepath.Glob(imageDir + "/*.tar")
	if err != nil {
		return err
	}
	snapshotter, err := chooseSnapshotter()
	if err != nil {
		return err
	}
	client, err := dialContainerd()
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()

	for _, path := range archives {
		stored, err := storeArchive(ctx, client, path)
		if err != nil {
			return fmt.Errorf("importing %s: %w", path, err)
		}
		for _, image := range stored {
			if err := unpack(ctx, containerd.NewImage(client, image), snapshotter); err != nil {
				return fmt.Errorf("unpacking %s: %w", image.Name, err)
			}
		}
	}
	if _, err := client.GetImage(ctx, pauseImage); err != nil {
		return fmt.Errorf("no pod can start without the pause image from %s: %w", imageDir, err)
	}
	supervisor.Log(ctx).Info("the built-in images are ready")
	return nil
}

// storeArchive returns an archive's images, importing them if they are absent or have changed.
func storeArchive(ctx context.Context, client *containerd.Client, path string) ([]images.Image, error) {
	archive, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = archive.Close() }()
	sum, err := digest.FromReader(archive)
	if err != nil {
		return nil, err
	}
	stored, err := client.ImageService().List(ctx, fmt.Sprintf("labels.%q==%q", archiveLabel, sum))
	if err != nil || len(stored) > 0 {
		return stored, err
	}

	supervisor.Log(ctx).Info("importing", zap.String("archive", path))
	if _, err := archive.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	labels := map[string]string{archiveLabel: sum.String(), pinnedLabel: "pinned"}
	return client.Import(ctx, archive, containerd.WithImageLabels(labels))
}

func unpack(ctx context.Context, image containerd.Image, snapshotter string) error {
	if done, err := image.IsUnpacked(ctx, snapshotter); done || err != nil {
		return err
	}
	return image.Unpack(ctx, snapshotter, containerd.WithUnpackApplyOpts(diff.WithSyncFs(true)))
}
