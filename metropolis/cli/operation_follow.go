package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// abortTimeout bounds the abort of a drain that a command has given up on.
const abortTimeout = 10 * time.Second

// A follower prints what an operation warns of, each text once.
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
	_, err := client.Call(ctx, s.api, s.api.ListOperations, &pb.ListOperationsRequest{})
	if status.Code(err) == codes.Unimplemented {
		return errors.New("the cluster's release cannot drain a worker by itself: use the metroctl of that release, or --force to go ahead without")
	}
	return err
}

// awaitRemoval waits for the operation, if there is one, that drains a worker and then takes its role
// or deletes it. A command that gives up takes its request back.
func (f *follower) awaitRemoval(ctx context.Context, op *pb.Operation) error {
	f.see(op)
	err := f.api.AwaitOperation(ctx, op, op.GetSubject()+" to drain", f.see)
	if err == nil || hasStopped(err) {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
	defer cancel()
	_, abortErr := client.Call(ctx, f.api, f.api.SetOperationState, &pb.SetOperationStateRequest{Id: op.GetId(), State: pb.OperationState_OPERATION_STATE_ABORTED})
	switch {
	case f.api.AwaitOperation(ctx, op, "the cordon to be lifted", f.see) == nil:
		return nil // It was done before the abort.
	case abortErr != nil:
		return fmt.Errorf("%w\nThe cluster goes on with it: see `metroctl operation list`", err)
	}
	return fmt.Errorf("%w\nNo role was changed; --force goes ahead without eviction", err)
}

func hasStopped(err error) bool {
	_, stopped := errors.AsType[*client.StoppedError](err)
	return stopped
}
