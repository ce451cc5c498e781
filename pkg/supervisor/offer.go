package supervisor

import (
	"context"
	"iter"
)

// Offer shows value to callers of [Offers] until this run of the service
// returns. So an observer of the whole tree, such as an exporter of metrics,
// needs no wire to each service and is never left holding a dead one.
func Offer(ctx context.Context, value any) {
	run := scopeOf(ctx)
	if run == nil {
		return
	}
	c := run.service
	c.tree.mu.Lock()
	defer c.tree.mu.Unlock()
	if !run.closed {
		c.offers = append(c.offers, offer{run, value})
	}
}

type offer struct {
	run   *scope
	value any
}

// Offers yields each T that is on offer, with the path of its service, in the
// order of [Tree.Snapshot]. The tree is not locked meanwhile.
func Offers[T any](t *Tree) iter.Seq2[string, T] {
	return func(yield func(string, T) bool) {
		t.mu.Lock()
		all := t.root.appendOffers(nil)
		t.mu.Unlock()
		for _, o := range all {
			if value, ok := o.value.(T); ok && !yield(o.run.service.path, value) {
				return
			}
		}
	}
}

func (c *Child) appendOffers(list []offer) []offer {
	list = append(list, c.offers...)
	for _, child := range c.children {
		list = child.appendOffers(list)
	}
	return list
}
