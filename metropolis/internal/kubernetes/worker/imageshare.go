package worker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/images"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// followedFile has the sharings that this worker has followed. It lives and dies with the images.
	followedFile = containerdRoot + "/metropolis-shared-images"

	curatorTimeout = 5 * time.Second
	// copyInterval is how soon a worker asks again for an image that no other had.
	copyInterval = 15 * time.Second
	// maxSources bounds the workers that are asked in one round.
	maxSources = 16
	// stallTimeout ends a copy from a worker that has fallen silent.
	stallTimeout = 15 * time.Second
)

// copyImages is the service that copies the cluster's shared images from other workers. It keeps in coming the
// names that it is about to get, and leaves that unset until it has tried to find out.
//
// An image that nobody has is no fault of this node, so the service stays healthy and says so in its note.
func (w *Worker) copyImages(ctx context.Context, coming *event.Value[[]string]) error {
	defer coming.Set(nil)
	followed := &pb.SharedImages{}
	if err := storage.LoadReplaceable(followedFile, followed, supervisor.Log(ctx)); err != nil {
		return err
	}
	supervisor.Healthy(ctx)
	tried := map[string]bool{}
	for ctx.Err() == nil {
		changed := w.ImagesGeneration.Changed()
		var again <-chan time.Time
		supervisor.Note(ctx, "")
		if err := w.followSharings(ctx, followed, tried, coming); err != nil {
			supervisor.Note(ctx, err.Error())
			again = time.After(copyInterval)
		}
		coming.Set(nil)
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// followSharings gets each image that was shared later than followed says, and adds it there. Pods wait
// only for the first attempt at a name and digest, which it notes in tried.
func (w *Worker) followSharings(ctx context.Context, followed *pb.SharedImages, tried map[string]bool, coming *event.Value[[]string]) error {
	if w.ImagesGeneration.Get() == 0 {
		return nil
	}
	asking, cancel := context.WithTimeout(ctx, curatorTimeout)
	defer cancel()
	reply, err := w.Curator.GetSharedImages(asking, &pb.GetSharedImagesRequest{})
	if err != nil {
		return fmt.Errorf("asking which images are shared: %w", err)
	}
	shared, before := reply.GetShared().GetImages(), followed.GetImages()
	followed.Images = map[string]*pb.SharedImage{}
	var due []string
	for name, image := range shared {
		// After a restore the cluster's sharing may be the older one.
		if last := before[name]; last == nil || image.GetShared().AsTime().After(last.GetShared().AsTime()) {
			due = append(due, name)
		} else {
			followed.Images[name] = last
		}
	}
	slices.Sort(due)
	attempt := func(name string) string { return name + "@" + shared[name].GetDigest() }
	sources := w.imageSources()
	var lacking error
	for i, name := range due {
		coming.Set(slices.DeleteFunc(slices.Clone(due[i:]), func(name string) bool { return tried[attempt(name)] }))
		if err := w.obtain(ctx, name, shared[name].GetDigest(), sources); err != nil {
			tried[attempt(name)] = true
			lacking = fmt.Errorf("waiting for a worker that has %s: %w", name, err)
			continue
		}
		followed.Images[name] = shared[name]
		if err := storage.Save(followedFile, followed); err != nil {
			return err
		}
	}
	return lacking
}

// imageSources returns some of the other workers, by ID.
func (w *Worker) imageSources() map[string]*pb.Peer {
	sources := map[string]*pb.Peer{}
	for id, peer := range w.Peers.Get() { // in random order
		if id != w.NodeID && peer.GetAnnouncing() != pb.Announcing_ANNOUNCING_NOTHING && len(sources) < maxSources {
			sources[id] = peer
		}
	}
	return sources
}

// obtain takes those out of sources that do not answer, so that each holds up a round only once.
func (w *Worker) obtain(ctx context.Context, name, target string, sources map[string]*pb.Peer) error {
	same := func(image images.Image) bool { return image.Name == name && image.Target.Digest.String() == target }
	client, err := dialContainerd()
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	if loaded, err := loadedImages(ctx, client); err != nil || slices.ContainsFunc(loaded, same) {
		return err
	}
	err = errors.New("no other answers")
	for id, source := range sources {
		if err = w.copyFrom(ctx, source, name, target, same); err == nil {
			supervisor.Log(ctx).Info("copied an image", zap.String("image", name), zap.String("from", source.GetName()))
			return nil
		}
		if code := status.Code(err); code == codes.Unavailable || code == codes.Canceled {
			delete(sources, id)
		}
		err = fmt.Errorf("%s: %w", source.GetName(), err)
	}
	return err
}

// copyFrom trusts the source for nothing: the digest is the curator's word, and covers all the content.
func (w *Worker) copyFrom(ctx context.Context, source *pb.Peer, name, target string, same func(images.Image) bool) error {
	return rpc.Call(ports.On(source.GetAddress(), ports.Management), w.ClientTLS(source.GetNodeId()), func(conn *grpc.ClientConn) error {
		receiving, cancel := context.WithCancel(ctx)
		defer cancel()
		stalled := time.AfterFunc(stallTimeout, cancel)
		defer stalled.Stop()
		stream, err := pb.NewNodeManagementClient(conn).ExportImage(receiving, &pb.ExportImageRequest{Digest: target})
		if err != nil {
			return err
		}
		receive := func() (*pb.ExportImageResponse, error) {
			stalled.Reset(stallTimeout)
			defer stalled.Stop()
			return stream.Recv()
		}
		first, err := receive()
		if err != nil {
			return err
		}
		_, err = load(ctx, rpc.DataReader(first.GetData(), receive), name, func(sent []images.Image) error {
			if len(sent) != 1 || !same(sent[0]) {
				return errors.New("it sent another image")
			}
			return nil
		})
		return err
	})
}
