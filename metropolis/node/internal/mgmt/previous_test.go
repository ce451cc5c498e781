package mgmt

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestPreviousLogs(t *testing.T) {
	f := newFixture()
	f.PreviousOutputFile = filepath.Join(t.TempDir(), "previous")
	f.start(t)
	get := func(req *pb.GetLogsRequest) (lines []string, err error) {
		req.Previous = true
		replies, err := drain(f.management.GetLogs(t.Context(), req))
		for _, reply := range replies {
			lines = append(lines, reply.GetEntry().GetMessage())
		}
		return lines, err
	}
	_, err := get(&pb.GetLogsRequest{})
	wantError(t, err, codes.NotFound, "has not crashed")

	check(t, os.WriteFile(f.PreviousOutputFile, []byte("bad \xff byte\npanic: why\ncrashed\n"), 0o600))
	all := []string{"bad \uFFFD byte", "panic: why", "crashed"}
	for tail, want := range map[*uint32][]string{nil: all, new(uint32(0)): nil, new(uint32(2)): all[1:], new(uint32(9)): all} {
		if got, err := get(&pb.GetLogsRequest{Tail: tail}); err != nil || !slices.Equal(got, want) {
			t.Errorf("got %q (%v), want %q", got, err, want)
		}
	}
	for _, req := range []*pb.GetLogsRequest{{Follow: true}, {Path: "enrol"}, {MinSeverity: pb.Severity_SEVERITY_ERROR}} {
		_, err := get(req)
		wantError(t, err, codes.InvalidArgument, "plain text")
	}
}
