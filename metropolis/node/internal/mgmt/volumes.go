package mgmt

import (
	"context"

	"metropolis.local/metropolis/internal/kubernetes/builtin/volumes"
	pb "metropolis.local/proto/metropolis/v1"
)

func (m *management) ListVolumes(context.Context, *pb.ListVolumesRequest) (*pb.ListVolumesResponse, error) {
	files, err := volumes.Files{Tree: m.node.Tree}.List()
	return &pb.ListVolumesResponse{Files: files}, err
}

func (m *management) EraseVolume(_ context.Context, req *pb.EraseVolumeRequest) (*pb.EraseVolumeResponse, error) {
	return &pb.EraseVolumeResponse{}, volumes.Files{Tree: m.node.Tree}.Erase(req.GetName())
}
