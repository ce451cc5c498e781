package cli

import (
	"context"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	pb "metropolis.local/proto/metropolis/v1"
)

// Shutdown only records the call, and whether the cluster still had the node.
func (s *services) Shutdown(_ context.Context, request *pb.ShutdownRequest) (*pb.ShutdownResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !request.GetDryRun() {
		s.shutdowns = append(s.shutdowns, s.self.GetName()+" listed: "+yesNo(nodeByID(s.nodes, s.self.GetId()) != nil))
	}
	return &pb.ShutdownResponse{}, nil
}

func TestResetLeavesTheClusterFirst(t *testing.T) {
	c := newCluster(t, "cm,kc", "")
	fails(t, "node reset node-2").says("This erases node-2", "--yes")
	c.refuse(codes.FailedPrecondition, "the curator's reason")
	fails(t, "node reset --yes node-1").says("cannot leave the cluster", "the curator's reason", "--wipe-only")
	succeeds(t, "node reset --yes --no-wait node-2").prints("node-2 is stopping")
	// This node goes on answering, as one whose process had crashed would.
	fails(t, "node reset --yes --wipe-only node-1").says("The cluster is not told", "restarted before it had stopped")
	c.locked(func() {
		if want := []string{"node-2 listed: no", "node-1 listed: yes"}; !slices.Equal(c.shutdowns, want) {
			t.Errorf("the shutdowns were %q, want %q", c.shutdowns, want)
		}
	})
}
