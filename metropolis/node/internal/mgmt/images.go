package mgmt

import (
	"context"
	"io"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

// Images is a running worker's store of container images. Its methods are those of NodeManagement.
type Images interface {
	Load(ctx context.Context, archive io.Reader, name string) (digests map[string]string, err error)
	Export(ctx context.Context, digest string, to io.Writer) error
	List(context.Context) ([]*pb.Image, error)
	Remove(ctx context.Context, names []string, dryRun bool) ([]string, error)
}

func (m *management) checkWorker() error {
	if m.node.Status().GetNode().GetStatus().GetRunning().GetKubernetesWorker() == nil {
		return status.Error(codes.FailedPrecondition, "this node does not run KubernetesWorker, so it serves no images")
	}
	return nil
}

func (m *management) ListImages(ctx context.Context, _ *pb.ListImagesRequest) (*pb.ListImagesResponse, error) {
	if err := m.checkWorker(); err != nil {
		return nil, err
	}
	images, err := m.node.Images.List(ctx)
	return &pb.ListImagesResponse{Images: images}, err
}

func (m *management) RemoveImages(ctx context.Context, req *pb.RemoveImagesRequest) (*pb.RemoveImagesResponse, error) {
	if err := m.checkWorker(); err != nil {
		return nil, err
	}
	names, err := m.node.Images.Remove(ctx, req.GetNames(), req.GetDryRun())
	return &pb.RemoveImagesResponse{Names: names}, err
}

func (m *management) LoadImage(stream pb.NodeManagement_LoadImageServer) error {
	if err := m.checkWorker(); err != nil {
		return err
	}
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	digests, err := m.node.Images.Load(stream.Context(), rpc.DataReader(first.GetData(), stream.Recv), first.GetName())
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.LoadImageResponse{Names: slices.Sorted(maps.Keys(digests)), Digests: digests})
}

func (m *management) ExportImage(request *pb.ExportImageRequest, stream pb.NodeManagement_ExportImageServer) error {
	// A deleted node still has its certificate, and knows the digests.
	if caller := rpc.CallerOf(stream.Context()); caller.Kind != identity.User && !m.node.IsPeer(caller.ID) {
		return status.Error(codes.PermissionDenied, "this node does not know the caller as one of its cluster")
	}
	if err := m.checkWorker(); err != nil {
		return err
	}
	return m.node.Images.Export(stream.Context(), request.GetDigest(), rpc.DataWriter(func(data []byte) error {
		return stream.Send(&pb.ExportImageResponse{Data: data})
	}))
}
