package curator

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

// feed is a set of messages by ID, for watchers that want it once and then only its changes.
//
// Changes form a list, along which each watcher moves at its own pace. So a change costs the same
// whatever the size of the set, publishing never waits for a watcher, and the garbage collector
// drops what all have passed.
type feed[M proto.Message] struct {
	mu     sync.Mutex // guards the rest
	items  map[string]M
	latest *change[M]
	// whole is items as one change. It is nil until a watcher has begun at latest.
	whole *change[M]
}

type change[M proto.Message] struct {
	position *pb.Position
	changed  []M
	removed  []string
	next     *event.Value[*change[M]]

	encoding sync.Once
	encoded  rpc.Encoded
	err      error
}

// send gives a stream the change in the form of response. All watchers share its bytes: when
// thousands come back at once, a copy of the whole set for each would take gigabytes.
func (c *change[M]) send(stream grpc.ServerStream, response proto.Message) error {
	c.encoding.Do(func() { c.encoded, c.err = proto.Marshal(response) })
	if c.err != nil {
		return c.err
	}
	return stream.SendMsg(c.encoded)
}

func newFeed[M proto.Message]() *feed[M] {
	return &feed[M]{items: map[string]M{}, latest: &change[M]{next: new(event.Value[*change[M]])}}
}

// publish sets the given items, and removes those that are nil.
func (f *feed[M]) publish(position *pb.Position, items map[string]M) {
	f.mu.Lock()
	defer f.mu.Unlock()
	c := &change[M]{position: position, next: new(event.Value[*change[M]])}
	for id, item := range items {
		switch {
		case proto.Equal(item, f.items[id]):
		case item.ProtoReflect().IsValid():
			f.items[id], c.changed = item, append(c.changed, item)
		default:
			delete(f.items, id)
			c.removed = append(c.removed, id)
		}
	}
	if len(c.changed)+len(c.removed) > 0 || f.latest.position == nil {
		f.latest.next.Set(c)
		f.latest, f.whole = c, nil
	}
}

// watch yields the whole set as one change, and then every change in order, until ctx ends.
func (f *feed[M]) watch(ctx context.Context) iter.Seq[*change[M]] {
	return func(yield func(*change[M]) bool) {
		f.mu.Lock()
		if f.whole == nil {
			f.whole = &change[M]{position: f.latest.position, changed: slices.Collect(maps.Values(f.items)), next: f.latest.next}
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
