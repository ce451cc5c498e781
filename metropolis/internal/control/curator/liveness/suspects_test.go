package liveness

import (
	"testing"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestASilentWorkerIsDeadOnlyIfItsPeersHaveLostIt(t *testing.T) {
	const mute, nothing, kernel, node = pb.Life_LIFE_UNSPECIFIED, pb.Life_LIFE_NOTHING, pb.Life_LIFE_KERNEL, pb.Life_LIFE_NODE
	peer := func(life pb.Life) sighting { return sighting{life: life, worker: true} }
	controller, both := sighting{life: nothing, member: true}, sighting{life: nothing, worker: true, member: true}
	for name, c := range map[string]struct {
		all         []sighting
		alone, many verdict
	}{
		"nobody reaches it":                  {[]sighting{peer(nothing), controller}, dead, undecided},
		"one peer reaches it":                {[]sighting{peer(nothing), peer(node), controller}, serving, serving},
		"it is busy":                         {[]sighting{peer(nothing), peer(kernel)}, undecided, undecided},
		"no peer answers":                    {[]sighting{peer(mute), controller}, undecided, undecided},
		"there is no peer to ask":            {[]sighting{controller}, serving, serving},
		"its only peers are members as well": {[]sighting{both, both}, dead, serving},
	} {
		if alone, many := judge(c.all, false), judge(c.all, true); alone != c.alone || many != c.many {
			t.Errorf("%s: the verdicts are %d alone and %d among many, want %d and %d", name, alone, many, c.alone, c.many)
		}
	}
}
