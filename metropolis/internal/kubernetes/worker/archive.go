package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sort"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/platforms"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// A build is one entry of an archive that can run here.
type build struct {
	target   oci.Descriptor
	platform oci.Platform
}

// importArchive stores an archive's content under the lease in ctx, and returns the names that it is to have.
// containerd's own import would move each name before anything had checked the layers, and would want the
// blobs of every platform that can run here, where tools save only one.
func importArchive(ctx context.Context, store content.Store, file io.Reader, fallback string) ([]images.Image, error) {
	entries, err := readEntries(ctx, store, file)
	if err != nil {
		return nil, fmt.Errorf("reading a Docker or OCI archive, plain or in gzip or zstd: %w", err)
	}
	byName := map[string][]oci.Descriptor{}
	for _, entry := range entries {
		if name := cmp.Or(nameOf(entry), fallback); name != "" && !isAttestation(entry) {
			byName[name] = append(byName[name], entry)
		}
	}
	if len(byName) == 0 {
		return nil, errors.New("the archive does not name its image; give a name with --name")
	}
	var loaded []images.Image
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		target, err := chooseBuild(ctx, store, byName[name])
		if err == nil {
			// These labels keep the blobs from being collected.
			err = images.Walk(ctx, images.SetChildrenLabels(store, nativeChildren(store)), target)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		loaded = append(loaded, images.Image{Name: name, Target: target, Labels: map[string]string{pinnedLabel: "pinned"}})
	}
	return loaded, nil
}

func readEntries(ctx context.Context, store content.Store, file io.Reader) ([]oci.Descriptor, error) {
	plain, err := compression.DecompressStream(file)
	if err != nil {
		return nil, err
	}
	defer func() { _ = plain.Close() }()
	index, err := archive.ImportIndex(ctx, store, plain)
	if err != nil {
		return nil, err
	}
	return images.Children(ctx, store, index)
}

func nameOf(entry oci.Descriptor) string {
	name := cmp.Or(entry.Annotations[images.AnnotationImageName], entry.Annotations[oci.AnnotationRefName])
	if !strings.ContainsAny(name, "/:") {
		return "" // OCI archives often hold only a tag.
	}
	return fullName(name)
}

// isAttestation is for what describes an image and is none, as Docker, buildx and cosign mark it.
func isAttestation(entry oci.Descriptor) bool {
	return entry.Annotations[images.AnnotationManifestSubject] != "" || entry.Annotations["vnd.docker.reference.type"] != "" ||
		entry.Platform != nil && entry.Platform.OS == "unknown" ||
		strings.HasPrefix(entry.Annotations["kind"], "dev.cosignproject.cosign/") && !strings.Contains(entry.Annotations["kind"], "/image")
}

// nativeChildren follows an index only to the manifest that containerd would run.
func nativeChildren(store content.Store) images.HandlerFunc {
	return images.LimitManifests(images.FilterPlatforms(images.ChildrenHandler(store), platforms.Default()), platforms.Default(), 1)
}

// chooseBuild returns the one of a name's entries that suits this node best.
func chooseBuild(ctx context.Context, store content.Store, entries []oci.Descriptor) (oci.Descriptor, error) {
	native := platforms.Default()
	var builds []build
	var why error
	for _, entry := range entries {
		if platform, err := platformOf(ctx, store, entry); err != nil {
			why = err
		} else if !native.Match(platform) {
			why = fmt.Errorf("it has one for %s", platforms.Format(platform))
		} else if !slices.ContainsFunc(builds, func(b build) bool { return b.target.Digest == entry.Digest }) {
			builds = append(builds, build{entry, platform})
		}
	}
	if len(builds) == 0 {
		return oci.Descriptor{}, fmt.Errorf("the archive holds no image for %s: %w", platforms.DefaultString(), why)
	}
	sort.SliceStable(builds, func(i, j int) bool { return native.Less(builds[i].platform, builds[j].platform) })
	if len(builds) > 1 && !native.Less(builds[0].platform, builds[1].platform) {
		return oci.Descriptor{}, errors.New("the archive holds several images that would get this name; save each under its own")
	}
	return builds[0].target, nil
}

func platformOf(ctx context.Context, store content.Store, entry oci.Descriptor) (oci.Platform, error) {
	config, err := images.Config(ctx, store, entry, platforms.Default())
	if err != nil {
		return oci.Platform{}, err
	}
	return images.ConfigPlatform(ctx, store, config)
}
