package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

// abortTimeout bounds the abort of a drain that a command has given up on.
const abortTimeout = 10 * time.Second

// A follower prints what an operation warns of, each text once, and waits for it.
type follower struct {
	*session
	op     *pb.Operation
	warned map[string]bool
}

func (s *session) newFollower() *follower { return &follower{session: s, warned: map[string]bool{}} }

// see takes in a newer state of the operation, or a preview of it.
func (f *follower) see(op *pb.Operation) {
	f.op = op
	for _, warning := range op.GetWarnings() {
		if !f.warned[warning] {
			f.warned[warning] = true
			f.env.warnf("%s", warning)
		}
	}
}

// poll returns nil once the operation has no turn under way, and will start none.
func (f *follower) poll(ctx context.Context) error {
	reply, err := f.api.ListOperations(ctx, &pb.ListOperationsRequest{Id: f.op.GetId()})
	if err != nil {
		return err
	}
	if len(reply.GetOperations()) == 0 {
		return fmt.Errorf("the cluster no longer has the operation %s", f.op.GetId())
	}
	f.see(reply.GetOperations()[0])
	if f.op.GetState() == pb.OperationState_OPERATION_STATE_RUNNING || len(f.op.GetTurns()) > 0 {
		return notYet(cmp.Or(f.op.GetWaiting(), "the cluster is at work on it"))
	}
	return nil
}

// outcome returns nil if the operation is done, and otherwise says where it has been left.
func (f *follower) outcome() error {
	switch op := f.op; op.GetState() {
	case pb.OperationState_OPERATION_STATE_DONE:
		return nil
	case pb.OperationState_OPERATION_STATE_HALTED:
		return fmt.Errorf("the operation has halted: %s\nRun `metroctl operation resume %s`, or `abort`", op.GetFailure(), op.GetId())
	default:
		return errors.New(strings.TrimSuffix(fmt.Sprintf("the operation %s was %s meanwhile: %s", op.GetId(), operationState(op), op.GetFailure()), ": "))
	}
}

// drainMode is what a command that removes a worker asks for.
func drainMode(force bool) pb.DrainMode {
	if force {
		return pb.DrainMode_DRAIN_MODE_FORCE
	}
	return pb.DrainMode_DRAIN_MODE_EVICT
}

// checkCanDrain fails on a curator from before operations, which would take a worker's pods without a drain.
func (s *session) checkCanDrain(ctx context.Context, node *pb.Node, force bool) error {
	if force || !holds(node, kubernetesWorker) || dead(node) {
		return nil
	}
	_, err := call(ctx, s, s.api.ListOperations, &pb.ListOperationsRequest{})
	if status.Code(err) == codes.Unimplemented {
		return errors.New("the cluster's release cannot drain a worker by itself: use the metroctl of that release, or --force to go ahead without")
	}
	return err
}

// awaitRemoval waits for the operation, if there is one, that drains a worker and then takes its role
// or deletes it. A command that gives up takes its request back.
func (f *follower) awaitRemoval(ctx context.Context, op *pb.Operation) error {
	if f.see(op); op == nil {
		return nil
	}
	err := f.await(ctx, op.GetSubject()+" to drain", f.poll)
	if err == nil {
		return f.outcome()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
	defer cancel()
	_, abortErr := call(ctx, f.session, f.api.SetOperationState, &pb.SetOperationStateRequest{Id: op.GetId(), State: pb.OperationState_OPERATION_STATE_ABORTED})
	_ = f.await(ctx, "the cordon to be lifted", f.poll) // The cluster lifts it whether or not anyone waits.
	switch {
	case f.op.GetState() == pb.OperationState_OPERATION_STATE_DONE:
		return nil
	case abortErr != nil:
		return fmt.Errorf("%w\nThe cluster goes on with it: see `metroctl operation list`", err)
	}
	return fmt.Errorf("%w\nNo role was changed; --force goes ahead without eviction", err)
}
