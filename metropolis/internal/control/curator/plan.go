package curator

import (
	"cmp"
	"fmt"
	"slices"

	pb "metropolis.local/proto/metropolis/v1"
)

// MaxMembers is the most that etcd's makers advise: each member more slows every write.
const MaxMembers = 7

// action is a change to etcd's members. They are in the order in which to try them: a vote is
// gained before another is given up.
type action int

const (
	removeLearner action = iota
	promote
	removeVoter
	addLearner
)

type step struct {
	action   action
	nodeID   string
	name     string
	memberID uint64
	status   *pb.NodeStatus
}

func (s step) String() string {
	return fmt.Sprintf([...]string{
		removeLearner: "remove the learner %s",
		promote:       "promote %s",
		removeVoter:   "remove %s",
		addLearner:    "add %s as a learner",
	}[s.action], s.name)
}

// outcome says what a step that was taken has done to its node.
func (s step) outcome() string {
	return [...]string{
		removeLearner: "it has left etcd",
		promote:       "it votes in etcd",
		removeVoter:   "it has left etcd",
		addLearner:    "it is a learner in etcd",
	}[s.action]
}

// plan lists every change that would bring seats closer to the wish.
func plan(r *records, seats map[string]*pb.Seat) []step {
	var steps []step
	add := func(action action, id string) {
		steps = append(steps, step{action, id, cmp.Or(r.nodes[id].GetName(), id), seats[id].GetMemberId(), r.statuses[id]})
	}
	for id, seat := range seats {
		switch wanted := wantsSeat(r.nodes[id]); {
		case wanted && seat.GetLearner():
			add(promote, id)
		case !wanted && seat.GetLearner():
			add(removeLearner, id)
		case !wanted:
			add(removeVoter, id)
		}
	}
	for id, node := range r.nodes {
		if wantsSeat(node) && seats[id] == nil {
			add(addLearner, id)
		}
	}
	slices.SortFunc(steps, func(a, b step) int { return cmp.Or(cmp.Compare(a.action, b.action), cmp.Compare(a.name, b.name)) })
	return steps
}

// spareMembers returns how many more of voters can fail before quorum is lost. It is negative if
// they have none, or are none.
func spareMembers(voters []string, alive map[string]bool) int {
	spare := -(len(voters)/2 + 1)
	for _, id := range voters {
		if alive[id] {
			spare++
		}
	}
	return spare
}
