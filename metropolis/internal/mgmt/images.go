package mgmt

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

func (m *management) LoadImage(stream pb.NodeManagement_LoadImageServer) error {
	if m.node.Status().GetNode().GetStatus().GetRunning().GetKubernetesWorker() == nil {
		return status.Error(codes.FailedPrecondition, "this node does not run KubernetesWorker, so it keeps no images")
	}
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	names, err := m.node.LoadImage(stream.Context(), rpc.DataReader(first.GetData(), stream.Recv), first.GetName())
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.LoadImageResponse{Names: names})
}
