package mgmt

import (
	"context"

	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

// management serves NodeManagement.
type management struct {
	pb.UnimplementedNodeManagementServer
	node *Server
}

func (m *management) GetStatus(context.Context, *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	response := m.node.Status()
	response.ShuttingDown = m.shuttingDown()
	return response, nil
}

func (m *management) UpdateAddresses(ctx context.Context, req *pb.UpdateAddressesRequest) (*pb.UpdateAddressesResponse, error) {
	if err := m.node.UpdateAddresses(rpc.CallerOf(ctx), req); err != nil {
		return nil, err
	}
	return &pb.UpdateAddressesResponse{Backends: m.node.Status().GetBackends()}, nil
}
