package store

import (
	"context"
	"iter"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/event"
	pb "metropolis.local/proto/metropolis/v1"
)

// Feed is a set of messages by ID, for watchers that want it once and then only its changes.
//
// Changes form a list, along which each watcher moves at its own pace. So a change costs the same
// whatever the size of the set, publishing never waits for a watcher, and the garbage collector
// drops what all have passed.
type Feed[M proto.Message] struct {
	mu     sync.Mutex // guards the rest
	items  map[string]M
	latest *Change[M]
	// whole is items as one change. It is nil until a watcher has begun at latest.
	whole *Change[M]
}

// A Change is one step of a Feed.
type Change[M proto.Message] struct {
	Position *pb.Position
	Changed  []M
	Removed  []string
	next     *event.Value[*Change[M]]

	encoding sync.Once
	encoded  rpc.Encoded
	err      error
}

// Send gives a stream the change in the form of response. All watchers share its bytes: when
// thousands come back at once, a copy of the whole set for each would take gigabytes.
func (c *Change[M]) Send(stream grpc.ServerStream, response proto.Message) error {
	c.encoding.Do(func() { c.encoded, c.err = proto.Marshal(response) })
	if c.err != nil {
		return c.err
	}
	return stream.SendMsg(c.encoded)
}

func newFeed[M proto.Message]() *Feed[M] {
	return &Feed[M]{items: map[string]M{}, latest: &Change[M]{next: new(event.Value[*Change[M]])}}
}

// publish sets the given items, and removes those that are nil.
func (f *Feed[M]) publish(position *pb.Position, items map[string]M) {
	f.mu.Lock()
	defer f.mu.Unlock()
	c := &Change[M]{Position: position, next: new(event.Value[*Change[M]])}
	for id, item := range items {
		switch {
		case proto.Equal(item, f.items[id]):
		case item.ProtoReflect().IsValid():
			f.items[id], c.Changed = item, append(c.Changed, item)
		default:
			delete(f.items, id)
			c.Removed = append(c.Removed, id)
		}
	}
	if len(c.Changed)+len(c.Removed) > 0 || f.latest.Position == nil {
		f.latest.next.Set(c)
		f.latest, f.whole = c, nil
	}
}

// Watch yields the whole set as one change, and then every change in order, until ctx ends.
func (f *Feed[M]) Watch(ctx context.Context) iter.Seq[*Change[M]] {
	return func(yield func(*Change[M]) bool) {
		f.mu.Lock()
		if f.whole == nil {
			f.whole = &Change[M]{Position: f.latest.Position, Changed: slices.Collect(maps.Values(f.items)), next: f.latest.next}
		}
		c := f.whole
		f.mu.Unlock()
		for yield(c) {
			var err error
			if c, err = c.next.Await(ctx, nil); err != nil {
				return
			}
		}
	}
}
