// Package event holds the latest value of something for any number of watchers.
//
// A writer never waits for a watcher. A slow watcher skips the values in
// between, but sees values in the order they were set and always reaches the
// last one. That suits state, where only the present matters; it is no queue.
package event

import (
	"context"
	"iter"
	"sync"
)

// Value is a T that changes over time. The zero Value is ready and unset.
// Watchers share what is set, so nobody may modify it afterwards.
type Value[T any] struct {
	mu      sync.Mutex // guards the fields below
	current T
	set     bool
	changed chan struct{} // nil while nobody waits
}

// Set replaces the value and wakes the watchers, even if it is the same.
func (v *Value[T]) Set(value T) {
	v.Update(func(T) T { return value })
}

// Update atomically sets the value to what f makes of the current one, which
// is zero if unset. f must not use v.
func (v *Value[T]) Update(f func(T) T) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.current, v.set = f(v.current), true
	if v.changed != nil {
		close(v.changed)
		v.changed = nil
	}
}

// Get returns the value, or the zero T if it is unset.
func (v *Value[T]) Get() T {
	value, _ := v.Lookup()
	return value
}

// Lookup returns the value and whether it has been set.
func (v *Value[T]) Lookup() (T, bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.current, v.set
}

// Changed returns a channel that the next Set closes. Take it before calling
// Get, so that no change falls between the two.
func (v *Value[T]) Changed() <-chan struct{} {
	_, _, changed := v.observe()
	return changed
}

// Watch yields the current value, once there is one, and then the latest after
// each change. It ends with ctx.
func (v *Value[T]) Watch(ctx context.Context) iter.Seq[T] {
	return func(yield func(T) bool) {
		for ctx.Err() == nil {
			value, set, changed := v.observe()
			if set && !yield(value) {
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
}

// Await returns the first value it sees that satisfies ok, or ctx's error.
// A nil ok accepts any value that has been set.
func (v *Value[T]) Await(ctx context.Context, ok func(T) bool) (T, error) {
	for value := range v.Watch(ctx) {
		if ok == nil || ok(value) {
			return value, nil
		}
	}
	var zero T
	return zero, ctx.Err()
}

func (v *Value[T]) observe() (value T, set bool, changed <-chan struct{}) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.changed == nil {
		v.changed = make(chan struct{})
	}
	return v.current, v.set, v.changed
}
