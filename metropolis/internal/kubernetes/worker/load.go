package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
)

// Load stores the images of a Docker or OCI archive, ready to run and
// pinned, and returns their names. An image that the archive does not name gets name. If it fails,
// every name means what it did before.
func (Images) Load(ctx context.Context, archive io.Reader, name string) ([]string, error) {
	if name != "" && fullName(name) == "" {
		return nil, fmt.Errorf("%.200q is not an image's name, such as example.com/app:1", name)
	}
	snapshotter, err := chooseSnapshotter()
	if err != nil {
		return nil, err
	}
	client, err := dialContainerd()
	if err != nil {
		return nil, err
	}
	defer func() { _ = client.Close() }()
	ctx, release, err := client.WithLease(ctx)
	if err != nil {
		return nil, err
	}
	// Or the pieces of an upload that was cut short would fill the disk for a day.
	defer func() { _ = release(context.WithoutCancel(ctx)) }()

	loaded, err := importArchive(ctx, archive, fullName(name))
	if err != nil {
		return nil, err
	}
	var names []string
	for _, image := range loaded {
		if err := unpack(ctx, containerd.NewImage(client, image), snapshotter); err != nil {
			return nil, fmt.Errorf("unpacking %s: %w", image.Name, err)
		}
		names = append(names, image.Name)
	}
	// A caller that hangs up now must not leave half the names moved.
	finishing := context.WithoutCancel(ctx)
	if err := moveNames(finishing, client.ImageService(), loaded); err != nil {
		return nil, err
	}
	if err := dropReplaced(finishing, client); err != nil {
		return nil, fmt.Errorf("the images are loaded, but freeing those that they replace failed: %w", err)
	}
	return names, nil
}

// unnamed takes the place of containerd's store of names during an import, and stores nothing. An
// import would otherwise move each name before anything has checked the layers.
type unnamed struct{ images.Store }

func (unnamed) Update(_ context.Context, image images.Image, _ ...string) (images.Image, error) {
	return image, nil
}

// importArchive stores an archive's content under the lease in ctx, and returns the names that it is to have.
func importArchive(ctx context.Context, archive io.Reader, name string) ([]images.Image, error) {
	client, err := dialContainerd(containerd.WithServices(containerd.WithImageStore(unnamed{})))
	if err != nil {
		return nil, err
	}
	defer func() { _ = client.Close() }()
	plain, err := compression.DecompressStream(archive)
	if err != nil {
		return nil, fmt.Errorf("decompressing the archive: %w", err)
	}
	defer func() { _ = plain.Close() }()
	stored, err := client.Import(ctx, plain,
		containerd.WithImageLabels(map[string]string{pinnedLabel: "pinned"}),
		containerd.WithImageRefTranslator(func(ref string) string {
			if !strings.ContainsAny(ref, "/:") {
				return "" // OCI archives often hold only a tag.
			}
			return fullName(ref)
		}),
		containerd.WithSkipDigestRef(func(named string) bool { return named != "" }),
		containerd.WithDigestRef(func(digest.Digest) string { return name }),
	)
	switch {
	case errors.Is(err, images.ErrEmptyWalk):
		return nil, fmt.Errorf("the archive holds no image for %s", platforms.DefaultString())
	case err != nil:
		return nil, fmt.Errorf("reading a Docker or OCI archive: %w", err)
	case len(stored) == 0:
		return nil, errors.New("the archive does not name its image; give a name with --name")
	}
	return stored, nil
}

// fullName spells a name out as the kubelet will ask for it. It is empty if name is none.
func fullName(name string) string {
	parsed, err := reference.ParseDockerRef(name)
	if err != nil {
		return ""
	}
	return parsed.String()
}
