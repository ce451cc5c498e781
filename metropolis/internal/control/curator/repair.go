package curator

import (
	"context"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) GetUpkeep(ctx context.Context, _ *pb.GetUpkeepRequest) (*pb.GetUpkeepResponse, error) {
	members, err := s.maintenance.DescribeAll(ctx)
	return &pb.GetUpkeepResponse{Members: members}, err
}

func (s *server) GetMemberUpkeep(ctx context.Context, _ *pb.GetMemberUpkeepRequest) (*pb.GetMemberUpkeepResponse, error) {
	self, err := s.maintenance.Describe(ctx)
	if err != nil {
		return nil, store.EtcdError(err)
	}
	return &pb.GetMemberUpkeepResponse{Member: self}, nil
}

func (s *server) RepairEtcd(ctx context.Context, request *pb.RepairEtcdRequest) (*pb.RepairEtcdResponse, error) {
	return &pb.RepairEtcdResponse{}, s.maintenance.RepairAll(ctx, request)
}

func (s *server) RepairMember(ctx context.Context, request *pb.RepairMemberRequest) (*pb.RepairMemberResponse, error) {
	return &pb.RepairMemberResponse{}, s.maintenance.Repair(ctx, request.GetRepair())
}
