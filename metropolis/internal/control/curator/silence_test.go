package curator

import (
	"testing"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestASilentWorkerIsDeadOnlyIfItsPeersHaveLostIt(t *testing.T) {
	const mute, nothing, kernel, node = pb.Life_LIFE_UNSPECIFIED, pb.Life_LIFE_NOTHING, pb.Life_LIFE_KERNEL, pb.Life_LIFE_NODE
	peer := func(life pb.Life) testimony { return testimony{life: life, worker: true} }
	controller, both := testimony{life: nothing, member: true}, testimony{life: nothing, worker: true, member: true}
	for name, c := range map[string]struct {
		all         []testimony
		alone, many verdict
	}{
		"nobody reaches it":                  {[]testimony{peer(nothing), controller}, dead, undecided},
		"one peer reaches it":                {[]testimony{peer(nothing), peer(node), controller}, serving, serving},
		"it is busy":                         {[]testimony{peer(nothing), peer(kernel)}, undecided, undecided},
		"no peer answers":                    {[]testimony{peer(mute), controller}, undecided, undecided},
		"there is no peer to ask":            {[]testimony{controller}, serving, serving},
		"its only peers are members as well": {[]testimony{both, both}, dead, serving},
	} {
		if alone, many := judge(c.all, false), judge(c.all, true); alone != c.alone || many != c.many {
			t.Errorf("%s: the verdicts are %d alone and %d among many, want %d and %d", name, alone, many, c.alone, c.many)
		}
	}
}
