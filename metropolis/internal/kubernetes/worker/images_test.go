package worker

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
)

// writePause writes a new pause archive, and returns its image's ID.
func writePause(t *testing.T) string {
	image, err := random.Image(64, 1)
	must(t, err)
	config, err := image.ConfigFile()
	must(t, err)
	image, err = mutate.ConfigFile(image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: config.RootFS})
	must(t, err)
	tag, err := name.NewTag(pauseImage)
	must(t, err)
	must(t, os.MkdirAll(imageDir, 0o755))
	must(t, tarball.WriteToFile(filepath.Join(imageDir, "pause.tar"), tag, image))
	id, err := image.ConfigName()
	must(t, err)
	return id.String()
}

func TestImagesAreImportedWhenAbsentOrChanged(t *testing.T) {
	must(t, errors.Join(storage.RemoveTree(containerdRoot), storage.RemoveTree(imageDir)))
	ctx := supervise(t)
	must(t, newWorker().configureContainerd())
	daemon := supervisor.Start(ctx, "containerd", newWorker().runContainerd)
	must(t, daemon.Ready(ctx))
	if err := importImages(ctx); err == nil {
		t.Error("a missing pause image went unreported")
	}

	client, err := containerd.New(containerdSocket, containerd.WithDefaultNamespace(criNamespace))
	must(t, err)
	defer func() { _ = client.Close() }()
	var id string
	for range 2 {
		id = writePause(t)
		must(t, importImages(ctx))
		image, err := client.GetImage(ctx, pauseImage)
		must(t, err)
		config, err := image.Config(ctx)
		must(t, err)
		unpacked, err := image.IsUnpacked(ctx, "overlayfs")
		must(t, err)
		if config.Digest.String() != id || !unpacked {
			t.Fatalf("the image is %s (unpacked: %t), want %s unpacked", config.Digest, unpacked, id)
		}
	}

	daemon.Stop()
	must(t, Teardown(ctx))
	must(t, newWorker().configureContainerd())
	must(t, supervisor.Start(ctx, "containerd", newWorker().runContainerd).Ready(ctx))
	status, err := cri.NewImageServiceClient(client.Conn().(*grpc.ClientConn)).ImageStatus(ctx,
		&cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: pauseImage}}, grpc.WaitForReady(true))
	must(t, err)
	if got := status.GetImage(); got.GetId() != id || !got.GetPinned() {
		t.Errorf("after a teardown the kubelet sees %v, want %s pinned", got, id)
	}

	before, err := client.ImageService().Get(ctx, pauseImage)
	must(t, err)
	must(t, importImages(ctx))
	again, err := client.ImageService().Get(ctx, pauseImage)
	must(t, err)
	if !again.UpdatedAt.Equal(before.UpdatedAt) {
		t.Error("an unchanged archive was imported again")
	}
}
