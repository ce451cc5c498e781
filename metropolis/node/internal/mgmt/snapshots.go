package mgmt

import (
	"context"
	"errors"
	"io"
	"io/fs"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

const snapshotPiece = 256 << 10

func (m *management) ListSnapshots(context.Context, *pb.ListSnapshotsRequest) (*pb.ListSnapshotsResponse, error) {
	list, err := m.node.Snapshots.List()
	return &pb.ListSnapshotsResponse{Snapshots: list}, err
}

func (m *management) FetchSnapshot(request *pb.FetchSnapshotRequest, stream pb.NodeManagement_FetchSnapshotServer) error {
	f, described, err := m.node.Snapshots.Open(request.GetId())
	if errors.Is(err, fs.ErrNotExist) {
		return status.Errorf(codes.NotFound, "this node has no snapshot %.80q: see `metroctl cluster snapshots`", request.GetId())
	} else if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	for {
		piece := make([]byte, snapshotPiece)
		n, err := f.Read(piece)
		if errors.Is(err, io.EOF) {
			return stream.Send(&pb.FetchSnapshotResponse{Backup: described})
		} else if err != nil {
			return err
		}
		if err := stream.Send(&pb.FetchSnapshotResponse{Data: piece[:n]}); err != nil {
			return err
		}
	}
}
