package mgmt

import (
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/pkg/logtree"
	pb "metropolis.local/proto/metropolis/v1"
)

const maxSearchBytes = 200

func (m *management) GetLogs(req *pb.GetLogsRequest, stream pb.NodeManagement_GetLogsServer) error {
	if req.GetPrevious() {
		return m.previousLogs(req, stream)
	}
	ctx := stream.Context()
	path, err := m.findPath(ctx, req.GetPath())
	// A follower may be waiting for a service that has yet to start, and whose path is not known.
	waits := req.GetFollow() && status.Code(err) == codes.NotFound
	if err != nil && !waits {
		return err
	}
	query := logtree.Query{Path: path, Text: req.GetText(), Tail: -1, Follow: req.GetFollow()}
	if len(query.Text) > maxSearchBytes {
		return status.Errorf(codes.InvalidArgument, "the text to look for may have %d bytes", maxSearchBytes)
	}
	if req.Tail != nil {
		query.Tail = int(min(req.GetTail(), math.MaxInt32))
	}
	if since := req.GetSince().AsDuration(); since > 0 {
		query.Since = time.Now().Add(-since)
	} else if req.GetSince() != nil {
		return status.Errorf(codes.InvalidArgument, "since must be positive, not %v", since)
	}
	var known bool
	if query.MinLevel, known = levelOf(req.GetMinSeverity()); !known {
		return status.Errorf(codes.InvalidArgument, "there is no severity %d", req.GetMinSeverity())
	}
	for e := range m.node.Logs.Read(ctx, query) {
		if waits && through(e.Path, req.GetPath()) == "" && e.Serial != 0 {
			continue
		}
		entry := &pb.LogEntry{Time: timestamppb.New(e.Time), Path: e.Path, Severity: severityOf(e.Level), Message: e.Message}
		if err := stream.Send(&pb.GetLogsResponse{Entry: entry}); err != nil {
			return err
		}
	}
	return status.FromContextError(ctx.Err()).Err()
}

// findPath returns the path that is name, or else the only one that ends in it.
// The logs are searched only if no service is meant, since that reads all of them.
func (m *management) findPath(ctx context.Context, name string) (string, error) {
	if name == "" {
		return "", nil
	}
	found := map[string]bool{}
	consider := func(path string) {
		if meant := through(path, name); meant != "" {
			found[meant] = true
		}
	}
	for _, service := range m.node.Tree.Snapshot() {
		consider(service.Path)
	}
	if len(found) == 0 {
		for e := range m.node.Logs.Read(ctx, logtree.Query{MinLevel: zapcore.DebugLevel, Tail: -1}) {
			consider(e.Path)
		}
	}
	switch paths := slices.Sorted(maps.Keys(found)); {
	case found[name]:
		return name, nil
	case len(paths) == 1:
		return paths[0], nil
	case len(paths) > 1:
		return "", status.Errorf(codes.InvalidArgument, "%q could mean any of %s", name, strings.Join(paths, ", "))
	}
	return "", status.Errorf(codes.NotFound, "this node has no service or log at %.200q", name)
}

// through returns a path as far as the end of name, or nothing if name is no part of it.
func through(path, name string) string {
	if i := strings.Index("."+path+".", "."+name+"."); i >= 0 {
		return path[:i+len(name)]
	}
	return ""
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
