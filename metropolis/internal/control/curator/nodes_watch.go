package curator

import (
	"time"

	"google.golang.org/grpc"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// watchPause gathers the changes of a busy cluster, since each round looks at every node.
	watchPause = 50 * time.Millisecond
	// nodesPerMessage keeps a message far under gRPC's 4 MiB, whatever the nodes' labels.
	nodesPerMessage = 100
)

// sentNode is what a watcher last got of a node. Stored messages never change, so pointers tell.
type sentNode struct {
	record *pb.Node
	status *pb.NodeStatus
	health pb.Health
}

func (s *server) WatchNodes(_ *pb.WatchNodesRequest, stream grpc.ServerStreamingServer[pb.WatchNodesResponse]) error {
	ctx, sent := stream.Context(), map[string]sentNode{}
	return s.store.AtEachChange(ctx, func() (time.Duration, error) {
		// A curator that is cut off must not go on saying that nothing has changed.
		if err := s.store.SyncTo(ctx, time.Now().Add(-time.Second)); err != nil {
			return 0, err
		}
		change := store.Read(s.store, func(r *store.Records) *pb.WatchNodesResponse { return s.changesSince(r, sent) })
		for len(change.GetChanged()) > nodesPerMessage {
			if err := stream.Send(&pb.WatchNodesResponse{Changed: change.GetChanged()[:nodesPerMessage], More: true}); err != nil {
				return 0, err
			}
			change.Changed = change.GetChanged()[nodesPerMessage:]
		}
		err := stream.Send(change)
		time.Sleep(watchPause)
		return time.Second, err // Health changes no record.
	})
}

// changesSince also brings sent up to date.
func (s *server) changesSince(r *store.Records, sent map[string]sentNode) *pb.WatchNodesResponse {
	var change pb.WatchNodesResponse
	for id, node := range r.Nodes {
		if now := (sentNode{node, r.Statuses[id], s.liveness.Health(id)}); now != sent[id] {
			sent[id], change.Changed = now, append(change.Changed, s.withHealth(r.Describe(node)))
		}
	}
	for id := range sent {
		if r.Nodes[id] == nil {
			delete(sent, id)
			change.Removed = append(change.Removed, id)
		}
	}
	return &change
}
