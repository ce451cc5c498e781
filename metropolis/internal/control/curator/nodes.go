package curator

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/consensus/maintenance"
	"metropolis.local/metropolis/internal/control/curator/disruption"
	"metropolis.local/metropolis/internal/control/curator/operations"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/rpc"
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
	nodes := store.Read(s.store, func(r *store.Records) []*pb.Node {
		nodes := slices.Collect(maps.Values(r.Nodes))
		for i, node := range nodes {
			nodes[i] = r.Describe(node)
		}
		return nodes
	})
	for _, node := range nodes {
		s.withHealth(node)
	}
	slices.SortFunc(nodes, func(a, b *pb.Node) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return nodes
}

// withHealth fills in what the heartbeats say of a node, and returns it.
func (s *server) withHealth(node *pb.Node) *pb.Node {
	node.Health = pb.Health_HEALTH_UNKNOWN
	if store.IsEnrolled(node) {
		node.Health, node.HeartbeatAge = s.liveness.HealthAndAge(node.GetId())
	}
	return node
}

func (s *server) DeleteNode(ctx context.Context, request *pb.DeleteNodeRequest) (*pb.DeleteNodeResponse, error) {
	_, op, err := s.operations.Apply(ctx, operations.Change{
		Require: func(need pb.Permission) error { return s.require(ctx, need) },
		User:    rpc.CallerOf(ctx).Name, Node: request.GetNode(), Delete: true, Drain: request.GetDrain(), DryRun: request.GetDryRun(),
	})
	return &pb.DeleteNodeResponse{Operation: op}, err
}

func (s *server) GetControlPlane(context.Context, *pb.GetControlPlaneRequest) (*pb.GetControlPlaneResponse, error) {
	response := &pb.GetControlPlaneResponse{ApiAddress: store.Read(s.store, s.describeSettings).GetSettings().GetApi().GetAddress()}
	for _, member := range s.store.CurrentBackends().GetMembers() {
		node := s.store.Node(member.GetNodeId())
		response.Members = append(response.Members, &pb.Node{
			Id: member.GetNodeId(), Name: member.GetName(), Roles: node.GetRoles(), Seat: node.GetSeat(), Status: &pb.NodeStatus{ExternalAddress: member.GetAddress()},
		})
	}
	return response, nil
}

func (s *server) GetCluster(ctx context.Context, _ *pb.GetClusterRequest) (*pb.GetClusterResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	alive := s.liveness.ProbeMembers(ctx)
	leader, err := s.store.LeaderID(ctx)
	if err != nil {
		return nil, store.EtcdError(err)
	}
	raft, err := s.store.RaftStatus(ctx)
	if err != nil {
		return nil, store.EtcdError(err)
	}

	response := store.Read(s.store, s.describeSettings)
	response.Backends, response.LeaderId, response.WriteBlock = s.store.CurrentBackends(), leader, maintenance.WriteBlock(raft)
	var voters []string
	for _, node := range s.describeNodes() {
		if node.GetSeat() == nil {
			continue
		}
		id := node.GetId()
		response.Members = append(response.Members, &pb.GetClusterResponse_Member{
			NodeId: id, Name: node.GetName(), Learner: !store.IsVoter(node), Alive: alive[id],
		})
		if store.IsVoter(node) {
			voters = append(voters, id)
		}
		if node.GetSeat().GetMemberId() == raft.Leader {
			response.RaftLeaderId = id
		}
	}
	available := store.Read(s.store, func(r *store.Records) map[string]bool { return disruption.Available(r, alive) })
	response.FailuresTolerated = uint32(max(0, disruption.SpareMembers(voters, available)))
	return response, nil
}
