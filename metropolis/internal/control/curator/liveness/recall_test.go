package liveness

import (
	"fmt"
	"testing"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestManySilentNodesAreRecalledInTurn(t *testing.T) {
	const silent = 3 * recallsInRound
	tracker, r := &Tracker{heartbeats: newHeartbeats()}, store.NewRecords()
	for i := range 2 * silent {
		id := fmt.Sprint(i)
		r.Nodes[id] = &pb.Node{Id: id, State: pb.NodeState_NODE_STATE_UP}
		if i >= silent {
			tracker.Hear(id)
		}
	}
	recalled := map[string]bool{}
	for range 100 {
		round := tracker.toRecall(r)
		if len(round) != recallsInRound {
			t.Fatalf("a round has %d nodes, want %d", len(round), recallsInRound)
		}
		for _, node := range round {
			recalled[node.GetId()] = true
		}
	}
	if len(recalled) != silent {
		t.Errorf("%d nodes were recalled, want the %d that are silent", len(recalled), silent)
	}
}
