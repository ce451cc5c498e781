package mgmt

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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
	names, err := m.node.LoadImage(stream.Context(), &upload{stream: stream, rest: first.GetData()}, first.GetName())
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.LoadImageResponse{Names: names})
}

// upload reads the data of a stream's messages. It holds one at a time, so the sender goes at the disk's pace.
type upload struct {
	stream pb.NodeManagement_LoadImageServer
	rest   []byte
}

func (u *upload) Read(p []byte) (int, error) {
	for len(u.rest) == 0 {
		next, err := u.stream.Recv()
		if err != nil {
			return 0, err
		}
		u.rest = next.GetData()
	}
	n := copy(p, u.rest)
	u.rest = u.rest[n:]
	return n, nil
}
