package cli

import (
	"errors"
	"io"
	"testing"

	"metropolis.local/metropolis/cli/internal/contexts"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestARebuiltNodeIsRecognisedWheneverItReturns(t *testing.T) {
	c := newCluster(t, "cm")
	s := &session{env: &environment{stderr: io.Discard}, creds: c.issue(nil)}
	target := contexts.Node{ID: c.nodes[0].GetId(), Name: "node-1", Address: c.address(1)}
	for epoch, want := range map[uint64]error{1: errNotRebuilt, 2: nil} {
		for silences := range 3 {
			c.locked(func() { c.position, c.restarting = &pb.Position{Epoch: epoch}, silences })
			if err := s.awaitEpoch(t.Context(), target, s.creds, 2, "the boot before"); !errors.Is(err, want) {
				t.Errorf("in epoch %d, after %d calls with no answer: got %v, want %v", epoch, silences, err, want)
			}
		}
	}
}
