package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	imageServiceSocket = runDir + "/images.sock"
	// maxCRIMessage is the kubelet's own limit.
	maxCRIMessage = 16 << 20
)

// An imageService stands between the kubelet and containerd's images. It lets a loaded image answer for any
// name that means it, whatever a pod's pull policy, and adds the cluster's logins to pulls.
type imageService struct {
	cri.UnimplementedImageServiceServer
	settings *event.Value[*pb.ClusterSettings]
	// coming has the names of the shared images that are on their way here.
	coming event.Value[[]string]
}

func (s *imageService) run(ctx context.Context) error {
	if err := storage.RemoveTree(imageServiceSocket); err != nil {
		return err
	}
	listener, err := net.Listen("unix", imageServiceSocket)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	if err := os.Chmod(imageServiceSocket, 0o600); err != nil {
		return err
	}
	server := grpc.NewServer()
	cri.RegisterImageServiceServer(server, s)
	defer context.AfterFunc(ctx, server.Stop)()
	supervisor.Healthy(ctx)
	return cmp.Or(server.Serve(listener), ctx.Err())
}

// pass makes a call on a new connection, which has no backoff to sit out after containerd has restarted.
func pass[Request, Response any](ctx context.Context, call func(cri.ImageServiceClient, context.Context, Request, ...grpc.CallOption) (*Response, error), request Request) (*Response, error) {
	conn, err := dialCRI()
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	return call(cri.NewImageServiceClient(conn), ctx, request, grpc.MaxCallRecvMsgSize(maxCRIMessage))
}

func (*imageService) ListImages(ctx context.Context, request *cri.ListImagesRequest) (*cri.ListImagesResponse, error) {
	return pass(ctx, cri.ImageServiceClient.ListImages, request)
}

func (*imageService) RemoveImage(ctx context.Context, request *cri.RemoveImageRequest) (*cri.RemoveImageResponse, error) {
	return pass(ctx, cri.ImageServiceClient.RemoveImage, request)
}

func (*imageService) ImageFsInfo(ctx context.Context, request *cri.ImageFsInfoRequest) (*cri.ImageFsInfoResponse, error) {
	return pass(ctx, cri.ImageServiceClient.ImageFsInfo, request)
}

func (s *imageService) ImageStatus(ctx context.Context, request *cri.ImageStatusRequest) (*cri.ImageStatusResponse, error) {
	name, err := s.loadedAs(ctx, request.GetImage().GetImage())
	if err != nil {
		return nil, err
	}
	if name != "" {
		request.Image.Image = name
	}
	return pass(ctx, cri.ImageServiceClient.ImageStatus, request)
}

func (s *imageService) PullImage(ctx context.Context, request *cri.PullImageRequest) (*cri.PullImageResponse, error) {
	name, err := s.loadedAs(ctx, request.GetImage().GetImage())
	if err != nil {
		return nil, err
	}
	if name != "" {
		held, err := pass(ctx, cri.ImageServiceClient.ImageStatus, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: name}})
		if err == nil && held.GetImage() == nil {
			err = fmt.Errorf("%s is still being loaded", name)
		}
		return &cri.PullImageResponse{ImageRef: held.GetImage().GetId()}, err
	}
	logins := loginsFor(request.GetImage().GetImage(), s.settings.Get().GetRegistries())
	if request.GetAuth() != nil || len(logins) == 0 {
		return pass(ctx, cri.ImageServiceClient.PullImage, request)
	}
	// A pull carries one login, which containerd shows to that login's host alone.
	var failures []error
	for _, request.Auth = range logins {
		pulled, err := pass(ctx, cri.ImageServiceClient.PullImage, request)
		if err == nil {
			return pulled, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

// loadedAs returns the name of the loaded image that a pod means, or "" if there is none.
func (s *imageService) loadedAs(ctx context.Context, asked string) (string, error) {
	named, err := reference.ParseDockerRef(asked)
	if err != nil || digest.Digest(asked).Validate() == nil {
		return "", nil // It is an ID, or containerd's to refuse.
	}
	// Podman puts localhost/ before the name of what it builds.
	names := []string{named.String(), "localhost/" + reference.FamiliarString(named)}
	pinned, byDigest := named.(reference.Digested)
	_, err = s.coming.Await(ctx, func(coming []string) bool {
		return !slices.ContainsFunc(coming, func(name string) bool {
			return slices.Contains(names, name) || strings.HasPrefix(name, named.Name()+":") && byDigest
		})
	})
	if err != nil {
		return "", err
	}
	client, err := dialContainerd()
	if err != nil {
		return "", err
	}
	defer func() { _ = client.Close() }()
	loaded, err := loadedImages(ctx, client)
	if err != nil {
		return "", err
	}
	for _, name := range names {
		if slices.ContainsFunc(loaded, func(image images.Image) bool { return image.Name == name }) {
			return name, nil
		}
	}
	for _, image := range loaded {
		if byDigest && hasDigest(ctx, client.ContentStore(), image.Target, pinned.Digest()) {
			return image.Name, nil
		}
	}
	return "", nil
}

// hasDigest reports whether a digest is that of an image's index, or of the manifest that runs here.
func hasDigest(ctx context.Context, store content.Store, target oci.Descriptor, wanted digest.Digest) bool {
	if target.Digest == wanted || !images.IsIndexType(target.MediaType) {
		return target.Digest == wanted
	}
	children, _ := nativeChildren(store)(ctx, target) // An image that is being removed has none.
	return len(children) > 0 && hasDigest(ctx, store, children[0], wanted)
}
