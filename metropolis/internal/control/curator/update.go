package curator

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/system/bundle"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

const bundlePiece = 256 << 10

func (s *server) StartUpdate(stream pb.Management_StartUpdateServer) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	manifest, err := bundle.ReadManifest(first.GetManifest())
	if err != nil {
		return status.Errorf(codes.InvalidArgument, "the bundle is refused: %v", err)
	}
	// The checks come before the upload, and again after it.
	response, err := s.operations.StartUpdate(ctx, manifest, first.GetBatchSize(), true)
	if err != nil {
		return err
	}
	if !first.GetDryRun() {
		if err := s.bundles.Add(manifest.ID(), rpc.DataReader(first.GetData(), stream.Recv)); err != nil {
			return status.Errorf(codes.FailedPrecondition, "storing the bundle: %v", err)
		}
		if response, err = s.operations.StartUpdate(ctx, manifest, first.GetBatchSize(), false); err != nil {
			return err
		}
	}
	return stream.SendAndClose(response)
}

func (s *server) GetUpdate(context.Context, *pb.GetUpdateRequest) (*pb.GetUpdateResponse, error) {
	return s.operations.DescribeUpdate(), nil
}

func (s *server) SetUpdateState(ctx context.Context, request *pb.SetUpdateStateRequest) (*pb.SetUpdateStateResponse, error) {
	_, err := s.operations.SetState(ctx, rpc.CallerOf(ctx).Name, store.UpdateID, pb.OperationState(request.GetState()))
	return &pb.SetUpdateStateResponse{Update: s.operations.DescribeUpdate().GetUpdate()}, err
}

func (s *server) FetchBundle(request *pb.FetchBundleRequest, stream pb.Curator_FetchBundleServer) error {
	// Only the record's ID becomes part of a path.
	id := store.Read(s.store, func(r *store.Records) string { return r.Update.GetBundleId() })
	if id == "" || id != request.GetBundleId() {
		return status.Error(codes.NotFound, "that is not the bundle of the latest update")
	}
	f, err := os.Open(s.bundles.Path(id))
	if errors.Is(err, fs.ErrNotExist) {
		return status.Error(codes.NotFound, "it does not have the bundle")
	} else if err != nil {
		return err
	}
	defer f.Close()
	for {
		piece := make([]byte, bundlePiece)
		n, err := f.Read(piece)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.Send(&pb.FetchBundleResponse{Data: piece[:n]}); err != nil {
			return err
		}
	}
}
