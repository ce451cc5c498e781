package uplink

import (
	"testing"
	"time"

	"metropolis.local/metropolis/internal/trust/identity"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestWhenANodeFollowsALaterEpoch(t *testing.T) {
	const own, later = 5, 9
	for name, c := range map[string]struct {
		restored    uint64
		sinceQuorum time.Duration
		want        uint64
	}{
		"a rehearsal beside a cluster that serves":  {later, time.Second, own},
		"a rehearsal that has been recovered since": {later - 1, time.Second, own},
		"a restore after a disaster":                {later, quorumMemory, later},
		"a recovery, or a restore that takes over":  {0, time.Second, later},
		"a recovery of a cluster that was restored": {own, time.Second, later},
	} {
		var u Uplink
		u.book.Set(&storedv1.AddressBook{Backends: &pb.Backends{Position: &pb.Position{Epoch: own}}})
		u.quorumSeen.Set(time.Now().Add(-c.sinceQuorum))
		err := u.UpdateAddresses(identity.Caller{Kind: identity.Curator}, &pb.UpdateAddressesRequest{
			Backends: &pb.Backends{Position: &pb.Position{Epoch: later, RestoredEpoch: c.restored}},
		})
		if got := u.book.Get().GetBackends().GetPosition().GetEpoch(); got != c.want || (err == nil) != (c.want == later) {
			t.Errorf("%s: the node is in epoch %d, and says %v", name, got, err)
		}
	}
}
