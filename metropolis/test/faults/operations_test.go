package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// overlapOperations starts two reboots at once, and kills the leader or a node at one step of them.
// Whatever becomes of them, only one node is ever told to go down at a time.
func (r *run) overlapOperations(dice *rand.Rand) {
	s := r.survey()
	members := s.members()
	first, second := pick(dice, members), pick(dice, slices.Concat(members, workers))
	step := pick(dice, []pb.TurnStep{pb.TurnStep_TURN_STEP_DRAIN, pb.TurnStep_TURN_STEP_ACT})
	dead := pick(dice, []string{s.leader, first, second})
	r.announce("crash in overlapping operations", "%s, when %s or %s is at %s", dead, first, second, step)
	for _, name := range []string{first, second} {
		delete(r.pods, name)
		request := &pb.StartOperationRequest{
			Id: fmt.Sprint(dice.Uint64()), Kind: pb.OperationKind_OPERATION_KIND_REBOOT, Nodes: []*pb.NodeSelector{s.selector(name)}, AcceptQuorumLoss: len(members) < 3,
		}
		cluster.Eventually(r.t, "the reboot of "+name+" to be stored", func() error {
			ctx, cancel := context.WithTimeout(r.t.Context(), 4*callTimeout)
			defer cancel()
			_, err := r.traffic.anyCurator.StartOperation(ctx, request)
			return err
		})
	}
	cluster.Eventually(r.t, "that step", func() error {
		turns, active, err := r.turns()
		if err == nil && active && !slices.ContainsFunc(turns, func(turn *pb.Turn) bool { return turn.GetStep() >= step }) {
			return errors.New("it has not been reached")
		}
		return err
	})
	r.kill(dead)
	hold(dice)
	r.start(dead)
	cluster.Poll(r.t, "the operations to end", 2*r.Patience, 100*time.Millisecond, r.operationsEnded)
}

// turns returns those that are under way, and whether any operation has work left.
func (r *run) turns() (turns []*pb.Turn, active bool, err error) {
	ctx, cancel := context.WithTimeout(r.t.Context(), callTimeout)
	defer cancel()
	list, err := r.traffic.anyCurator.ListOperations(ctx, &pb.ListOperationsRequest{})
	var acting []string
	for _, op := range list.GetOperations() {
		turns, active = append(turns, op.GetTurns()...), active || op.GetState() == pb.OperationState_OPERATION_STATE_RUNNING
		if slices.ContainsFunc(op.GetTurns(), func(turn *pb.Turn) bool { return turn.GetStep() == pb.TurnStep_TURN_STEP_ACT }) {
			acting = append(acting, op.GetSubject())
		}
	}
	if len(acting) > 1 {
		r.t.Errorf("%s have been told to go down at once", acting)
	}
	return turns, active || len(turns) > 0, err
}

func (r *run) operationsEnded() error {
	turns, active, err := r.turns()
	if active {
		return fmt.Errorf("operations are under way, with the turns %v", turns)
	}
	return err
}
