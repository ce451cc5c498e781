package worker

import (
	"context"
	"errors"
	"fmt"
	"slices"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
)

// moveNames gives each image its name. If one cannot have it, the others get their old meanings back.
func moveNames(ctx context.Context, store images.Store, loaded []images.Image) error {
	var undo []func() error
	for _, image := range loaded {
		previous, err := store.Get(ctx, image.Name)
		restore := func() error { return store.Delete(ctx, image.Name) }
		if errdefs.IsNotFound(err) {
			_, err = store.Create(ctx, image)
		} else if err == nil {
			restore = func() error {
				_, err := store.Update(ctx, previous)
				return err
			}
			_, err = store.Update(ctx, image)
		}
		if err != nil {
			err = fmt.Errorf("naming %s: %w", image.Name, err)
			for _, restore := range slices.Backward(undo) {
				err = errors.Join(err, restore())
			}
			return err
		}
		undo = append(undo, restore)
	}
	return nil
}

// dropReplaced frees the images that have lost their last name. CRI keeps each under its ID too, which
// would hold it for ever. A container's snapshot holds the layers that it runs on until it has gone.
func dropReplaced(ctx context.Context, client *containerd.Client) error {
	all, err := client.ImageService().List(ctx)
	if err != nil {
		return err
	}
	named := map[digest.Digest]bool{} // manifests, and the configurations whose digests are the IDs
	for _, image := range all {
		if isID(image) {
			continue
		}
		named[image.Target.Digest] = true
		// An image that is still being pulled has no configuration yet, and no ID either.
		if config, err := image.Config(ctx, client.ContentStore(), platforms.Default()); err == nil {
			named[config.Digest] = true
		}
	}
	for _, image := range all {
		if isID(image) && !named[digest.Digest(image.Name)] && !named[image.Target.Digest] {
			if err := client.ImageService().Delete(ctx, image.Name, images.SynchronousDelete()); err != nil && !errdefs.IsNotFound(err) {
				return err
			}
		}
	}
	return nil
}
