// Package fakeapi gives tests client-go's fake clientset, with watches that share no object.
//
// The fake's own send what changed between a list and its watch without copying it. Package
// informercache trims each object in place, as a real client allows, and so would race with the fake's store.
package fakeapi

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

// New returns a clientset that holds the objects.
func New(objects ...runtime.Object) *fake.Clientset {
	client := fake.NewSimpleClientset(objects...)
	own := client.WatchReactionChain[0]
	client.PrependWatchReactor("*", func(action clienttesting.Action) (bool, watch.Interface, error) {
		handled, shared, err := own.React(action)
		if err != nil {
			return handled, nil, err
		}
		return handled, copying(shared), nil
	})
	return client
}

func copying(shared watch.Interface) watch.Interface {
	events := make(chan watch.Event)
	copies := watch.NewProxyWatcher(events)
	go func() {
		defer shared.Stop()
		// Each side's channel is nil while it is the other's turn.
		var next watch.Event
		in, out := shared.ResultChan(), chan watch.Event(nil)
		for {
			select {
			case event := <-in:
				next, in, out = *event.DeepCopy(), nil, events
			case out <- next:
				in, out = shared.ResultChan(), nil
			case <-copies.StopChan():
				return
			}
		}
	}()
	return copies
}
