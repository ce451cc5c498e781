package curator

import (
	"fmt"
	"testing"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestManySilentNodesAreChronicledInTurn(t *testing.T) {
	const nodes = 2*healthEventsInRound + 1
	s, r := &server{heartbeats: newHeartbeats()}, newRecords()
	s.heartbeats.blindSince = time.Now().Add(-heartbeatTimeout)
	for i := range nodes {
		id := fmt.Sprint(i)
		r.nodes[id] = &pb.Node{Id: id, State: pb.NodeState_NODE_STATE_UP}
	}
	silent := map[string]bool{}
	for round, want := range []int{healthEventsInRound, healthEventsInRound, 1, 0} {
		events := s.healthChanges(enrolledIDs(r), silent)
		if len(events) != want {
			t.Fatalf("round %d has %d events, want %d", round, len(events), want)
		}
		for _, event := range events {
			silent[event.GetNodeId()] = true
		}
	}
}
