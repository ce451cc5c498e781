package rebuild

import (
	"fmt"
	"strings"
	"testing"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestOnlyTheFreshestOfALostQuorumRebuilds(t *testing.T) {
	at := func(name string, epoch, term, index uint64) survivor {
		return survivor{name, &pb.GetMemberStateResponse{Epoch: epoch, LogPosition: &pb.LogPosition{Term: term, Index: index}}}
	}
	serving := func(name string, epoch uint64) survivor {
		return survivor{name, &pb.GetMemberStateResponse{Epoch: epoch, Serves: true}}
	}
	own := at("a", 2, 5, 100)
	for _, c := range []struct {
		name    string
		own     survivor
		others  []survivor
		giveUp  []string
		refusal string
	}{
		{"alone", own, []survivor{{name: "b"}}, nil, ""},
		{"level with another", own, []survivor{at("b", 2, 5, 100)}, nil, ""},
		{"a longer log of an earlier term", own, []survivor{at("b", 2, 4, 900)}, nil, ""},
		{"a damaged member", own, []survivor{{"b", &pb.GetMemberStateResponse{Epoch: 2}}}, nil, ""},
		{"a quorum from before a rebuild", own, []survivor{serving("b", 1), at("c", 1, 9, 900)}, nil, ""},
		{"its own quorum", serving("a", 2), nil, nil, "a is in a quorum"},
		{"cut off from a quorum", own, []survivor{serving("b", 2)}, []string{"b"}, "b is in a quorum"},
		{"a longer log", own, []survivor{at("b", 2, 5, 101)}, nil, "cluster recover b`"},
		{"a later term", own, []survivor{at("b", 2, 6, 90), at("c", 2, 5, 900)}, nil, "cluster recover b`, or lose those writes with --give-up b,c"},
		{"a later epoch", own, []survivor{at("b", 3, 1, 1)}, nil, "cluster recover b`"},
		{"one of two given up", own, []survivor{at("b", 2, 6, 90), at("c", 2, 5, 900)}, []string{"b"}, "cluster recover c`"},
		{"both given up", own, []survivor{at("b", 2, 6, 90), at("c", 2, 5, 900)}, []string{"b", "c"}, ""},
	} {
		if err := judgeSurvivors(c.own, c.others, c.giveUp); (err == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("%s: got %v, want %q", c.name, err, c.refusal)
		}
	}
}
