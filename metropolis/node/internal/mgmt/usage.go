package mgmt

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/system/pid1"
	pb "metropolis.local/proto/metropolis/v1"
)

func (*management) GetUsage(context.Context, *pb.GetUsageRequest) (*pb.GetUsageResponse, error) {
	usage, err := pid1.Usage()
	if err != nil {
		return nil, status.Errorf(codes.Internal, "reading the machine's usage: %v", err)
	}
	return usage, nil
}
