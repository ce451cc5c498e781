package worker

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

// Images is a running worker's container images, as an operator sees them.
type Images struct{}

func dialContainerd() (*containerd.Client, error) {
	return containerd.New(containerdSocket, containerd.WithDefaultNamespace(criNamespace))
}

// List returns each image under each of its tags, or if it has none, under its digests.
func (Images) List(ctx context.Context) (list []*pb.Image, err error) {
	client, err := dialContainerd()
	if err != nil {
		return nil, err
	}
	defer func() { _ = client.Close() }()
	all, used, err := surveyImages(ctx, client)
	tagged := taggedTargets(all)
	for _, image := range all {
		if isID(image) || isDigested(image) && tagged[image.Target.Digest] {
			continue
		}
		size, _ := image.Size(ctx, client.ContentStore(), platforms.Default()) // One that is being pulled has none yet.
		list = append(list, &pb.Image{
			Name: image.Name, Digest: image.Target.Digest.String(), SizeBytes: max(0, size), Origin: originOf(image), InUse: used[image.Target.Digest],
		})
	}
	slices.SortFunc(list, func(a, b *pb.Image) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return list, err
}

// Remove implements NodeManagement.RemoveImages. What has lost its last tag is freed.
func (Images) Remove(ctx context.Context, names []string, dryRun bool) (removed []string, err error) {
	wanted := map[string]bool{}
	for _, name := range names {
		if fullName(name) == "" {
			return nil, status.Errorf(codes.InvalidArgument, "%.200q is not an image's name, such as example.com/app:1", name)
		}
		wanted[fullName(name)] = true
	}
	client, err := dialContainerd()
	if err != nil {
		return nil, err
	}
	defer func() { _ = client.Close() }()
	all, used, err := surveyImages(ctx, client)
	if err != nil {
		return nil, err
	}
	var doomed, staying []images.Image
	for _, image := range all {
		switch {
		case !wanted[image.Name]:
			staying = append(staying, image)
		case originOf(image) == pb.ImageOrigin_IMAGE_ORIGIN_BUILT_IN:
			return nil, status.Errorf(codes.FailedPrecondition, "%s is built in", image.Name)
		case used[image.Target.Digest]:
			return nil, status.Errorf(codes.FailedPrecondition, "a pod uses %s: delete that first", image.Name)
		default:
			doomed, removed = append(doomed, image), append(removed, image.Name)
		}
	}
	if dryRun {
		return removed, nil
	}
	// A pull names an image by its digest too, which would hold it.
	lost, kept := taggedTargets(doomed), taggedTargets(staying)
	for _, image := range staying {
		if isDigested(image) && lost[image.Target.Digest] && !kept[image.Target.Digest] {
			doomed = append(doomed, image)
		}
	}
	ctx = context.WithoutCancel(ctx)
	for _, image := range doomed {
		if err := client.ImageService().Delete(ctx, image.Name, images.SynchronousDelete()); err != nil && !errdefs.IsNotFound(err) {
			return nil, fmt.Errorf("removing %s: %w", image.Name, err)
		}
	}
	return removed, dropReplaced(ctx, client)
}

// surveyImages returns every name of every image, and the targets from which containers were made.
func surveyImages(ctx context.Context, client *containerd.Client) (all []images.Image, used map[digest.Digest]bool, err error) {
	containers, err := client.ContainerService().List(ctx)
	if err != nil {
		return nil, nil, err
	}
	names := map[string]bool{}
	for _, container := range containers {
		names[container.Image] = true
	}
	all, err = client.ImageService().List(ctx)
	used = map[digest.Digest]bool{}
	for _, image := range all {
		used[image.Target.Digest] = used[image.Target.Digest] || names[image.Name]
	}
	return all, used, err
}

func isID(image images.Image) bool       { return digest.Digest(image.Name).Validate() == nil }
func isDigested(image images.Image) bool { return strings.Contains(image.Name, "@") }

func taggedTargets(all []images.Image) map[digest.Digest]bool {
	tagged := map[digest.Digest]bool{}
	for _, image := range all {
		if !isID(image) && !isDigested(image) {
			tagged[image.Target.Digest] = true
		}
	}
	return tagged
}

func originOf(image images.Image) pb.ImageOrigin {
	switch {
	case image.Labels[archiveLabel] != "":
		return pb.ImageOrigin_IMAGE_ORIGIN_BUILT_IN
	case image.Labels[pinnedLabel] != "":
		return pb.ImageOrigin_IMAGE_ORIGIN_LOADED
	}
	return pb.ImageOrigin_IMAGE_ORIGIN_PULLED
}
