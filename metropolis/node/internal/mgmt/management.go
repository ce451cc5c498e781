package mgmt

import (
	"context"
	"math"
	"slices"

	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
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

func (m *management) GetLogs(req *pb.GetLogsRequest, stream pb.NodeManagement_GetLogsServer) error {
	if req.GetPrevious() {
		return m.previousLogs(req, stream)
	}
	ctx := stream.Context()
	query := logtree.Query{Path: req.GetPath(), Tail: -1, Follow: req.GetFollow()}
	if req.Tail != nil {
		query.Tail = int(min(req.GetTail(), math.MaxInt32))
	}
	var known bool
	if query.MinLevel, known = levelOf(req.GetMinSeverity()); !known {
		return status.Errorf(codes.InvalidArgument, "there is no severity %d", req.GetMinSeverity())
	}
	// A follower may be waiting for a service that has yet to start.
	if !query.Follow && !m.hasPath(ctx, query.Path) {
		return status.Errorf(codes.NotFound, "this node has no service or log at %.200q", query.Path)
	}
	for e := range m.node.Logs.Read(ctx, query) {
		entry := &pb.LogEntry{Time: timestamppb.New(e.Time), Path: e.Path, Severity: severityOf(e.Level), Message: e.Message}
		if err := stream.Send(&pb.GetLogsResponse{Entry: entry}); err != nil {
			return err
		}
	}
	return status.FromContextError(ctx.Err()).Err()
}

// hasPath reports whether a service is at path, or anything was logged there.
func (m *management) hasPath(ctx context.Context, path string) bool {
	for range m.node.Logs.Read(ctx, logtree.Query{Path: path, MinLevel: zapcore.DebugLevel, Tail: 1}) {
		return true
	}
	return slices.ContainsFunc(m.node.Tree.Snapshot(), func(s supervisor.Status) bool { return s.Path == path })
}

func levelOf(severity pb.Severity) (zapcore.Level, bool) {
	switch severity {
	case pb.Severity_SEVERITY_UNSPECIFIED, pb.Severity_SEVERITY_DEBUG:
		return zapcore.DebugLevel, true
	case pb.Severity_SEVERITY_INFO:
		return zapcore.InfoLevel, true
	case pb.Severity_SEVERITY_WARNING:
		return zapcore.WarnLevel, true
	case pb.Severity_SEVERITY_ERROR:
		return zapcore.ErrorLevel, true
	}
	return 0, false
}

func severityOf(level zapcore.Level) pb.Severity {
	switch {
	case level >= zapcore.ErrorLevel:
		return pb.Severity_SEVERITY_ERROR
	case level == zapcore.WarnLevel:
		return pb.Severity_SEVERITY_WARNING
	case level == zapcore.InfoLevel:
		return pb.Severity_SEVERITY_INFO
	}
	return pb.Severity_SEVERITY_DEBUG
}
