package cli

import (
	"context"
	"crypto/x509"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "metropolis.local/proto/metropolis/v1"
)

// services is the gRPC side of one node of a cluster.
type services struct {
	pb.UnimplementedManagementServer
	pb.UnimplementedNodeManagementServer
	pb.UnimplementedNodeDebugServer
	healthpb.UnimplementedHealthServer
	*cluster
	self    *pb.Node
	address string
}

func (s *services) register(server *grpc.Server) {
	pb.RegisterManagementServer(server, s)
	pb.RegisterNodeManagementServer(server, s)
	pb.RegisterNodeDebugServer(server, s)
	healthpb.RegisterHealthServer(server, s)
}

func (s *services) Check(context.Context, *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.noQuorum || s.self.GetSeat() == nil {
		return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_NOT_SERVING}, nil
	}
	return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, nil
}

func (s *services) backends() *pb.Backends {
	backends := &pb.Backends{Position: s.position}
	for _, node := range holders(s.nodes, consensusMember) {
		backends.Members = append(backends.Members, &pb.Backend{NodeId: node.GetId(), Address: node.GetStatus().GetExternalAddress()})
	}
	return backends
}

func (s *services) GetCluster(context.Context, *pb.GetClusterRequest) (*pb.GetClusterResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	reply := &pb.GetClusterResponse{
		Settings:     &pb.ClusterSettings{Name: "prod", Api: &pb.ClusterSettings_API{Address: s.floating}},
		Backends:     s.backends(),
		RaftLeaderId: s.self.GetId(),
	}
	for _, node := range holders(s.nodes, consensusMember) {
		reply.Members = append(reply.Members, &pb.GetClusterResponse_Member{NodeId: node.GetId(), Name: node.GetName(), Alive: !dead(node)})
	}
	return reply, nil
}

const workerFilter = "has(node.roles.kubernetes_worker)"

func (s *services) GetNodes(request *pb.GetNodesRequest, stream pb.Management_GetNodesServer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	nodes := s.nodes
	if request.GetFilter() == workerFilter {
		nodes = holders(nodes, kubernetesWorker)
	} else if request.GetFilter() != "" {
		return status.Error(codes.InvalidArgument, "the filter has a syntax error")
	}
	for _, node := range nodes {
		if err := stream.Send(&pb.GetNodesResponse{Node: node}); err != nil {
			return err
		}
	}
	return nil
}

func (s *services) UpdateNodeRoles(_ context.Context, request *pb.UpdateNodeRolesRequest) (*pb.UpdateNodeRolesResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.nextRefusal(); err != nil {
		return nil, err
	}
	node := nodeByID(s.nodes, request.GetNode().GetId())
	var set roleSet
	for r, desired := range map[role]*bool{consensusMember: request.ConsensusMember, kubernetesController: request.KubernetesController, kubernetesWorker: request.KubernetesWorker} {
		if (desired == nil && holds(node, r)) || (desired != nil && *desired) {
			set = append(set, r)
		}
	}
	if !request.GetDryRun() {
		node.Roles = set.proto()
		s.follow(node)
	}
	return &pb.UpdateNodeRolesResponse{Node: proto.CloneOf(node)}, nil
}

func (*services) ListOperations(context.Context, *pb.ListOperationsRequest) (*pb.ListOperationsResponse, error) {
	return &pb.ListOperationsResponse{}, nil
}

func (s *services) UpdateNodeLabels(_ context.Context, request *pb.UpdateNodeLabelsRequest) (*pb.UpdateNodeLabelsResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	node := nodeByID(s.nodes, request.GetNode().GetId())
	proto.Merge(node, &pb.Node{Labels: request.GetSet()})
	for _, key := range request.GetRemove() {
		delete(node.Labels, key)
	}
	return &pb.UpdateNodeLabelsResponse{Node: proto.CloneOf(node)}, nil
}

func (s *services) ApproveNode(_ context.Context, request *pb.ApproveNodeRequest) (*pb.ApproveNodeResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	node := nodeByID(s.nodes, request.GetNode().GetId())
	if node.State = pb.NodeState_NODE_STATE_UP; s.stuck[node.GetName()] {
		node.State = pb.NodeState_NODE_STATE_APPROVED
	}
	return &pb.ApproveNodeResponse{Node: proto.CloneOf(node)}, nil
}

func (s *services) DeleteNode(_ context.Context, request *pb.DeleteNodeRequest) (*pb.DeleteNodeResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	node := nodeByID(s.nodes, request.GetNode().GetId())
	if err := s.nextRefusal(); err != nil {
		return nil, err
	}
	if !request.GetDryRun() && !s.stuck[node.GetName()] {
		s.nodes = slices.DeleteFunc(s.nodes, func(n *pb.Node) bool { return n == node })
	}
	return &pb.DeleteNodeResponse{}, nil
}

func (s *services) CreateTicket(_ context.Context, request *pb.CreateTicketRequest) (*pb.CreateTicketResponse, error) {
	ticket := &pb.Ticket{Id: "t1", MaxUses: request.GetMaxUses(), Roles: request.GetRoles(), AutoApprove: request.GetAutoApprove()}
	return &pb.CreateTicketResponse{Ticket: ticket, Text: "good-for-" + request.GetLifetime().AsDuration().String()}, nil
}

func (s *services) ListTickets(context.Context, *pb.ListTicketsRequest) (*pb.ListTicketsResponse, error) {
	return &pb.ListTicketsResponse{}, nil
}

func (s *services) IssueKubernetesCredential(_ context.Context, request *pb.IssueKubernetesCredentialRequest) (*pb.IssueKubernetesCredentialResponse, error) {
	s.locked(func() { s.issued++ })
	return &pb.IssueKubernetesCredentialResponse{
		Certificate: s.sign(must(x509.ParsePKIXPublicKey(request.GetPublicKey())), nil),
		Authority:   s.ca.Certificate.Raw,
	}, nil
}

func (s *services) GetStatus(context.Context, *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.restarting > 0 {
		s.restarting--
		return nil, status.Error(codes.Unavailable, "it is restarting")
	}
	return &pb.GetStatusResponse{Node: proto.CloneOf(s.self), Backends: s.backends()}, nil
}

// UpdateAddresses restores the quorum once every member knows where it is itself.
func (s *services) UpdateAddresses(_ context.Context, request *pb.UpdateAddressesRequest) (*pb.UpdateAddressesResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.told[s.self.GetName()] = request.GetAddresses()
	s.self.Status.ExternalAddress = s.address
	s.noQuorum = slices.ContainsFunc(holders(s.nodes, consensusMember), func(n *pb.Node) bool { return s.told[n.GetName()][n.GetId()] == "" })
	return &pb.UpdateAddressesResponse{}, nil
}

// rawText holds what a terminal would act on: a colour, a one-byte CSI, and a change of direction.
const rawText = "\x1b[31m\u009b\u202e"

// GetLogs echoes the request in its first entry.
func (s *services) GetLogs(request *pb.GetLogsRequest, stream pb.NodeManagement_GetLogsServer) error {
	entries := []*pb.LogEntry{
		{Path: request.GetPath(), Severity: request.GetMinSeverity(), Message: "from " + s.self.GetName()},
		{Path: "pod", Severity: pb.Severity_SEVERITY_ERROR, Message: rawText + "\nmore"},
	}
	if request.Tail != nil {
		entries = entries[:request.GetTail()]
	}
	for _, entry := range entries {
		if err := stream.Send(&pb.GetLogsResponse{Entry: entry}); err != nil {
			return err
		}
	}
	return nil
}

func (s *services) GetProfile(request *pb.GetProfileRequest, stream pb.NodeDebug_GetProfileServer) error {
	for _, piece := range []string{"\x00\xff", request.GetName()} {
		if err := stream.Send(&pb.GetProfileResponse{Data: []byte(piece)}); err != nil {
			return err
		}
	}
	return nil
}

func (s *services) Trace(*pb.TraceRequest, pb.NodeDebug_TraceServer) error {
	return status.Error(codes.FailedPrecondition, "this platform has no tracing "+rawText)
}

func (*services) ListVolumes(context.Context, *pb.ListVolumesRequest) (*pb.ListVolumesResponse, error) {
	return &pb.ListVolumesResponse{}, nil
}
