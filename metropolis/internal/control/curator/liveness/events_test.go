package liveness

import (
	"fmt"
	"testing"
	"time"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestManySilentNodesAreRecordedInTurn(t *testing.T) {
	const nodes = 2*healthEventsInRound + 1
	tracker, r := &Tracker{heartbeats: newHeartbeats()}, store.NewRecords()
	tracker.blindSince = time.Now().Add(-heartbeatTimeout)
	for i := range nodes {
		id := fmt.Sprint(i)
		r.Nodes[id] = &pb.Node{Id: id, State: pb.NodeState_NODE_STATE_UP}
	}
	silent := map[string]bool{}
	for round, want := range []int{healthEventsInRound, healthEventsInRound, 1, 0} {
		events := tracker.healthChanges(store.EnrolledIDs(r), silent)
		if len(events) != want {
			t.Fatalf("round %d has %d events, want %d", round, len(events), want)
		}
		for _, event := range events {
			silent[event.GetNodeId()] = true
		}
	}
}
