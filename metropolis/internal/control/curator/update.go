package curator

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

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
	var response pb.StartUpdateResponse
	start := func(store bool) error {
		o := s.outlook(ctx)
		return s.store.edit(ctx, func(r *records, b *batch) error {
			update, err := r.newUpdate(manifest, first.GetBatchSize(), o)
			if err != nil {
				return status.Error(codes.FailedPrecondition, err.Error())
			}
			if response.Update, response.Plan = update, r.describePlan(update, o.health); store && update != r.update {
				b.put(updateKey, update)
			}
			return nil
		})
	}
	// The checks come before the upload, and again after it.
	if err := start(false); err != nil {
		return err
	}
	if !first.GetDryRun() {
		if err := s.bundles.Add(manifest.ID(), rpc.DataReader(first.GetData(), stream.Recv)); err != nil {
			return status.Errorf(codes.FailedPrecondition, "storing the bundle: %v", err)
		}
		if err := start(true); err != nil {
			return err
		}
	}
	return stream.SendAndClose(&response)
}

func (s *server) GetUpdate(context.Context, *pb.GetUpdateRequest) (*pb.GetUpdateResponse, error) {
	return read(s.store, func(r *records) *pb.GetUpdateResponse {
		if r.update == nil {
			return &pb.GetUpdateResponse{}
		}
		return &pb.GetUpdateResponse{Update: r.update, Plan: r.describePlan(r.update, s.health)}
	}), nil
}

func (s *server) SetUpdateState(ctx context.Context, request *pb.SetUpdateStateRequest) (*pb.SetUpdateStateResponse, error) {
	wish := request.GetState()
	if wish != pb.UpdateState_UPDATE_STATE_RUNNING && wish != pb.UpdateState_UPDATE_STATE_PAUSED && wish != pb.UpdateState_UPDATE_STATE_ABORTED {
		return nil, status.Error(codes.InvalidArgument, "an update can only be resumed, paused or aborted")
	}
	var response pb.SetUpdateStateResponse
	return &response, s.store.edit(ctx, func(r *records, b *batch) error {
		response.Update = proto.CloneOf(r.update)
		switch state := r.update.GetState(); {
		case state == wish, state == pb.UpdateState_UPDATE_STATE_HALTED && wish == pb.UpdateState_UPDATE_STATE_PAUSED:
			return nil
		case !underWay(r.update):
			return status.Error(codes.FailedPrecondition, "no update is under way: start one with `metroctl cluster update BUNDLE`")
		case wish == pb.UpdateState_UPDATE_STATE_RUNNING:
			response.Update.Failure = ""
		}
		response.Update.State, response.Update.Waiting = wish, ""
		b.put(updateKey, response.GetUpdate())
		return nil
	})
}

func (s *server) FetchBundle(request *pb.FetchBundleRequest, stream pb.Curator_FetchBundleServer) error {
	// Only the record's ID becomes part of a path.
	id := read(s.store, func(r *records) string { return r.update.GetBundleId() })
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
