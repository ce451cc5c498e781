package client

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// watchSilence is how long a curator may send nothing before it counts as lost.
	watchSilence = 10 * time.Second
	retryPause   = 200 * time.Millisecond
)

var errStopped = errors.New("the caller has stopped the watch")

// FollowNodes yields all nodes, sorted by name, and again after each change. The caller must not change them.
//
// If a curator fails it yields the error, and unless the caller then stops, goes on with another. It
// ends when ctx does.
func (c *Client) FollowNodes(ctx context.Context) iter.Seq2[[]*pb.Node, error] {
	return func(yield func([]*pb.Node, error) bool) {
		for {
			var nodes []*pb.Node
			err := c.watchNodes(ctx, yield)
			if status.Code(err) == codes.Unimplemented { // An update has yet to reach this curator.
				nodes, err = c.Nodes(ctx, "")
			}
			if errors.Is(err, errStopped) || ctx.Err() != nil || !yield(nodes, err) {
				return
			}
			c.afterCall(ctx, err)
			select {
			case <-time.After(retryPause):
			case <-ctx.Done():
				return
			}
		}
	}
}

// watchNodes follows one stream to its end.
func (c *Client) watchNodes(ctx context.Context, yield func([]*pb.Node, error) bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(watchSilence, cancel)
	defer silence.Stop()
	stream, err := c.WatchNodes(ctx, &pb.WatchNodesRequest{})
	nodes, changed := map[string]*pb.Node{}, true
	for err == nil {
		var change *pb.WatchNodesResponse
		if change, err = stream.Recv(); err != nil {
			break
		}
		silence.Stop()
		for _, node := range change.GetChanged() {
			nodes[node.GetId()], changed = node, true
		}
		for _, id := range change.GetRemoved() {
			delete(nodes, id)
			changed = true
		}
		if changed && !change.GetMore() {
			changed = false
			all := slices.SortedFunc(maps.Values(nodes), func(a, b *pb.Node) int { return cmp.Compare(a.GetName(), b.GetName()) })
			if c.learn(all); !yield(all, nil) {
				return errStopped
			}
		}
		silence.Reset(watchSilence)
	}
	if ctx.Err() != nil {
		return status.Error(codes.Unavailable, "the curator has fallen silent")
	}
	return err
}
