package mgmt

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "metropolis.local/proto/metropolis/v1"
)

// previousLogs sends the file in which init keeps a crashed node process's
// output. That is plain text, so every line gets the time of the crash.
func (m *management) previousLogs(req *pb.GetLogsRequest, stream pb.NodeManagement_GetLogsServer) error {
	if req.GetPath() != "" || req.GetFollow() || req.GetSince() != nil || req.GetText() != "" || req.GetMinSeverity() > pb.Severity_SEVERITY_DEBUG {
		return status.Error(codes.InvalidArgument, "the previous output is plain text that has ended: it has no path, times or severity, and cannot be followed or searched")
	}
	info, err := os.Stat(m.node.PreviousOutputFile)
	if errors.Is(err, fs.ErrNotExist) {
		return status.Error(codes.NotFound, "the node process has not crashed since the node booted")
	} else if err != nil {
		return status.Error(codes.Internal, err.Error())
	}
	output, err := os.ReadFile(m.node.PreviousOutputFile)
	if err != nil {
		return status.Error(codes.Internal, err.Error())
	}
	lines := slices.Collect(strings.Lines(strings.ToValidUTF8(string(output), "\uFFFD")))
	if req.Tail != nil && uint64(req.GetTail()) < uint64(len(lines)) {
		lines = lines[len(lines)-int(req.GetTail()):]
	}
	for _, line := range lines {
		entry := &pb.LogEntry{Time: timestamppb.New(info.ModTime()), Severity: pb.Severity_SEVERITY_INFO, Message: strings.TrimSuffix(line, "\n")}
		if err := stream.Send(&pb.GetLogsResponse{Entry: entry}); err != nil {
			return err
		}
	}
	return nil
}
