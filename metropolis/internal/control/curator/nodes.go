package curator

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) GetNodes(request *pb.GetNodesRequest, stream grpc.ServerStreamingServer[pb.GetNodesResponse]) error {
	nodes, err := filterNodes(stream.Context(), request.GetFilter(), s.describeNodes())
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	for _, node := range nodes {
		if err := stream.Send(&pb.GetNodesResponse{Node: node}); err != nil {
			return err
		}
	}
	return nil
}

// describeNodes returns every node with its status and health, sorted by name.
func (s *server) describeNodes() []*pb.Node {
	nodes := read(s.store, func(r *records) []*pb.Node {
		nodes := slices.Collect(maps.Values(r.nodes))
		for i, node := range nodes {
			nodes[i] = r.describe(node)
		}
		return nodes
	})
	for _, node := range nodes {
		node.Health = pb.Health_HEALTH_UNKNOWN
		if isEnrolled(node) {
			node.Health, node.HeartbeatAge = s.heartbeats.health(node.GetId())
		}
	}
	slices.SortFunc(nodes, func(a, b *pb.Node) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return nodes
}

func (s *server) DeleteNode(ctx context.Context, request *pb.DeleteNodeRequest) (*pb.DeleteNodeResponse, error) {
	id, err := selectedID(request.GetNode())
	if err != nil {
		return nil, err
	}
	alive := s.callRoll(ctx)
	return &pb.DeleteNodeResponse{}, s.store.edit(ctx, func(r *records, b *batch) error {
		if r.tombstones[id] != nil || r.nodes[id].GetState() == pb.NodeState_NODE_STATE_LEAVING {
			return nil
		}
		node, err := r.selected(request.GetNode())
		if err != nil {
			return err
		}
		if err := r.checkDeparture(node, alive); err != nil || request.GetDryRun() {
			return err
		}
		if node.GetSeat() == nil {
			bury(b, node)
			return nil
		}
		// Its etcd must run on until its removal has committed, and that may need its vote.
		node.State, node.Roles = pb.NodeState_NODE_STATE_LEAVING, &pb.Roles{}
		b.put(nodeKey+id, node)
		return nil
	})
}

func (s *server) GetCluster(ctx context.Context, _ *pb.GetClusterRequest) (*pb.GetClusterResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	alive := s.callRoll(ctx)
	leader, err := s.leaderID(ctx)
	if err != nil {
		return nil, etcdError(err)
	}
	raft, err := s.raftStatus(ctx)
	if err != nil {
		return nil, etcdError(err)
	}

	response := read(s.store, s.describeSettings)
	response.Backends, response.LeaderId, response.WriteBlock = s.currentBackends(), leader, writeBlock(raft)
	var voters []string
	for _, node := range s.describeNodes() {
		if node.GetSeat() == nil {
			continue
		}
		id := node.GetId()
		response.Members = append(response.Members, &pb.GetClusterResponse_Member{
			NodeId: id, Name: node.GetName(), Learner: !isVoter(node), Alive: alive[id],
		})
		if isVoter(node) {
			voters = append(voters, id)
		}
		if node.GetSeat().GetMemberId() == raft.Leader {
			response.RaftLeaderId = id
		}
	}
	response.FailuresTolerated = uint32(max(0, spareMembers(voters, alive)))
	return response, nil
}
