package cli

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// nodesAtOnce bounds the connections of a command that asks every node.
const nodesAtOnce = 64

// inParallel calls do for each item in turn, with at most width calls under way.
func inParallel[T any](items []T, width int, do func(T)) {
	var calls errgroup.Group
	calls.SetLimit(width)
	for _, item := range items {
		calls.Go(func() error {
			do(item)
			return nil
		})
	}
	_ = calls.Wait()
}

// firstSuccess tries all items at once, and returns the first result. If all fail, it returns their errors.
func firstSuccess[T, Result any](ctx context.Context, items []T, try func(context.Context, T) (Result, error)) (none Result, errs []error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type attempt struct {
		result Result
		err    error
	}
	attempts := make(chan attempt, len(items))
	for _, item := range items {
		go func() {
			result, err := try(ctx, item)
			attempts <- attempt{result, err}
		}()
	}
	for range items {
		a := <-attempts
		if a.err == nil {
			return a.result, nil
		}
		errs = append(errs, a.err)
	}
	return none, errs
}

// awaitEachNode repeats check at each enrolled node while it returns NotYet. It returns the names of
// the nodes at which it failed otherwise, and of those at which it never passed.
func (s *session) awaitEachNode(ctx context.Context, nodes []*pb.Node, check func(context.Context, *client.Node) error) (silent, behind []string) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node *pb.Node) bool {
		return node.GetState() == pb.NodeState_NODE_STATE_NEW || node.GetState() == pb.NodeState_NODE_STATE_APPROVED
	})
	errs := make([]error, len(nodes))
	var asking errgroup.Group
	asking.SetLimit(nodesAtOnce)
	for i, target := range client.Locate(nodes...) {
		asking.Go(func() error {
			errs[i] = s.awaitAtNode(ctx, target, dead(nodes[i]), check)
			return nil
		})
	}
	_ = asking.Wait()
	for i, err := range errs {
		if isNotYet(err) {
			behind = append(behind, nodes[i].GetName())
		} else if err != nil {
			silent = append(silent, nodes[i].GetName())
		}
	}
	return silent, behind
}

// awaitAtNode asks only once, and briefly, if the curators do not hear the node either.
func (s *session) awaitAtNode(ctx context.Context, target client.Location, dead bool, check func(context.Context, *client.Node) error) error {
	if dead {
		return s.api.Ask(ctx, target, glanceTimeout, check)
	}
	return s.api.Ask(ctx, target, queryTimeout, func(ctx context.Context, node *client.Node) (last error) {
		err := client.Await(ctx, target.Name+" to hear", func(ctx context.Context) error {
			last = check(ctx, node)
			if isNotYet(last) || client.Expired(ctx) {
				return last
			}
			return nil
		})
		if err != nil {
			return err
		}
		return last
	})
}

// askEach makes one call to each node that has not failed. A failure goes into the node's outcome.
func askEach[Reply any](ctx context.Context, s *session, nodes outcomes, call func(context.Context, *client.Node) (Reply, error)) map[*outcome]Reply {
	replies := map[*outcome]Reply{}
	var mu sync.Mutex // guards replies
	inParallel(slices.Collect(nodes.pending()), nodesAtOnce, func(o *outcome) {
		patience := cmp.Or(s.env.timeout, queryTimeout)
		if dead(o.node) {
			patience = glanceTimeout
		}
		o.err = s.api.Ask(ctx, client.Locate(o.node)[0], patience, func(ctx context.Context, node *client.Node) error {
			reply, err := call(ctx, node)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				replies[o] = reply
			}
			return err
		})
	})
	return replies
}
