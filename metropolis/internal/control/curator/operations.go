package curator

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/consensus/maintenance"
	"metropolis.local/metropolis/internal/control/curator/operations"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) StartOperation(ctx context.Context, request *pb.StartOperationRequest) (*pb.StartOperationResponse, error) {
	if kind := request.GetKind(); kind != pb.OperationKind_OPERATION_KIND_UNSPECIFIED {
		if err := s.require(ctx, operations.Permission(&pb.Operation{Kind: kind})); err != nil {
			return nil, err
		}
	}
	asking, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	raft, err := s.store.RaftStatus(asking)
	if err != nil {
		return nil, store.EtcdError(err)
	}
	if maintenance.WriteBlock(raft) != pb.WriteBlock_WRITE_BLOCK_UNSPECIFIED {
		return nil, operations.NeedsDirectCall("etcd takes no writes")
	}
	return s.operations.StartPower(ctx, rpc.CallerOf(ctx).Name, request)
}

func (s *server) ListOperations(_ context.Context, request *pb.ListOperationsRequest) (*pb.ListOperationsResponse, error) {
	return &pb.ListOperationsResponse{Operations: s.operations.List(request.GetId())}, nil
}

func (s *server) SetOperationState(ctx context.Context, request *pb.SetOperationStateRequest) (*pb.SetOperationStateResponse, error) {
	if request.GetId() == "" {
		return nil, status.Error(codes.InvalidArgument, "the request names no operation")
	}
	ops := s.operations.List(request.GetId())
	if len(ops) == 0 {
		return nil, status.Errorf(codes.NotFound, "the cluster has no operation %.80q: see `metroctl operation list`", request.GetId())
	}
	if err := s.require(ctx, operations.Permission(ops[0])); err != nil {
		return nil, err
	}
	op, err := s.operations.SetState(ctx, rpc.CallerOf(ctx).Name, request.GetId(), request.GetState())
	return &pb.SetOperationStateResponse{Operation: op}, err
}
