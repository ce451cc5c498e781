package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "metropolis.local/proto/metropolis/v1"
)

// ErrDeleted is the end of a wait for a node that is no longer in the cluster.
var ErrDeleted = errors.New("the node has been deleted")

// Awaited is how a wait has ended for one node.
type Awaited struct {
	// Node is the latest record that was seen.
	Node *pb.Node
	Err  error
}

// AwaitNodes waits, on one watch, until check has returned nil or an error that is not Transient for
// each of the nodes. It returns their results in order. what follows a node's name, as "to be up" would.
func (c *Client) AwaitNodes(ctx context.Context, nodes []*pb.Node, what string, check func(*pb.Node) error) []Awaited {
	if len(nodes) == 0 {
		return nil
	}
	defer Progress(ctx, "")
	results := make([]Awaited, len(nodes))
	var waiting []*Awaited
	for i, node := range nodes {
		results[i] = Awaited{node, NotYet("the cluster has not answered")}
		waiting = append(waiting, &results[i])
	}
	for latest, err := range c.FollowNodes(ctx) {
		if Expired(ctx) {
			break
		}
		byID := map[string]*pb.Node{}
		for _, node := range latest {
			byID[node.GetId()] = node
		}
		waiting = slices.DeleteFunc(waiting, func(a *Awaited) bool {
			switch node := byID[a.Node.GetId()]; {
			case err != nil:
				a.Err = err
			case node == nil:
				a.Err = ErrDeleted
			default:
				a.Node, a.Err = node, check(node)
			}
			return !Transient(a.Err)
		})
		if len(waiting) == 0 {
			break
		}
		showWaiting(ctx, waiting[0].Node.GetName()+" "+what, waiting[0].Err)
	}
	for _, a := range waiting {
		a.Err = gaveUp(ctx, a.Node.GetName()+" "+what, a.Err)
	}
	return results
}

// AwaitOperation waits until an operation has no turn under way, and will start none. It fails unless
// the operation is then done. see is as for CheckOperation.
// A nil operation, as a reply has for a change that needed none, is done.
func (c *Client) AwaitOperation(ctx context.Context, op *pb.Operation, what string, see func(*pb.Operation)) error {
	if op == nil {
		return nil
	}
	return c.Await(ctx, what, func(ctx context.Context) error { return c.CheckOperation(ctx, op.GetId(), see) })
}

// CheckOperation is one attempt of AwaitOperation. It returns nil, NotYet or a *StoppedError, unless the
// call fails. see, which may be nil, is given the operation.
func (c *Client) CheckOperation(ctx context.Context, id string, see func(*pb.Operation)) error {
	reply, err := c.ListOperations(ctx, &pb.ListOperationsRequest{Id: id})
	if err != nil {
		return err
	}
	if len(reply.GetOperations()) == 0 {
		return fmt.Errorf("the cluster no longer has the operation %s", id)
	}
	op := reply.GetOperations()[0]
	if see != nil {
		see(op)
	}
	switch {
	case op.GetState() == pb.OperationState_OPERATION_STATE_RUNNING || len(op.GetTurns()) > 0:
		return NotYet(cmp.Or(op.GetWaiting(), "the cluster is at work on it"))
	case op.GetState() != pb.OperationState_OPERATION_STATE_DONE:
		return &StoppedError{op}
	}
	return nil
}

// A StoppedError is that of an operation which has halted, or was paused or aborted.
type StoppedError struct{ Operation *pb.Operation }

func (e *StoppedError) Error() string {
	op := e.Operation
	if op.GetState() == pb.OperationState_OPERATION_STATE_HALTED {
		return fmt.Sprintf("the operation has halted: %s\nRun `metroctl operation resume %s`, or `abort`", op.GetFailure(), op.GetId())
	}
	state := strings.ToLower(strings.TrimPrefix(op.GetState().String(), "OPERATION_STATE_"))
	return strings.TrimSuffix(fmt.Sprintf("the operation %s was %s meanwhile: %s", op.GetId(), state, op.GetFailure()), ": ")
}
