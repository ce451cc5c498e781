// Package informercache keeps copies of Kubernetes objects in memory, for a service
// that looks at all of them again whenever one changes. The copies stay as they
// are while the API is away.
package informercache

import (
	"context"
	"sync"

	"github.com/go-logr/zapr"
	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

// A Group is the caches of one service. The zero value is empty.
type Group struct {
	changed event.Value[struct{}]
	running sync.WaitGroup
	stops   []context.CancelFunc
}

// Follow adds a cache to g, and returns once it is full. The function it
// returns lists the objects, which must not be changed. If trim is not nil, it
// clears what need not be kept of each.
func Follow[T metav1.Object](ctx context.Context, g *Group, informer cache.SharedIndexInformer, trim func(T)) (func() []T, error) {
	err := informer.SetTransform(func(object any) (any, error) {
		if object, ok := object.(T); ok {
			object.SetManagedFields(nil)
			if trim != nil {
				trim(object)
			}
		}
		return object, nil
	})
	if err != nil {
		return nil, err
	}
	_, err = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(any) { g.Wake() },
		UpdateFunc: func(_, _ any) { g.Wake() },
		DeleteFunc: func(any) { g.Wake() },
	})
	if err != nil {
		return nil, err
	}
	log := zapr.NewLogger(supervisor.Log(ctx).WithOptions(zap.IncreaseLevel(zap.InfoLevel)))
	ctx, stop := context.WithCancel(klog.NewContext(ctx, log))
	g.stops = append(g.stops, stop)
	g.running.Go(func() { informer.RunWithContext(ctx) })
	select {
	case <-informer.HasSyncedChecker().Done():
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	return func() []T {
		var objects []T
		for _, object := range informer.GetStore().List() {
			objects = append(objects, object.(T))
		}
		return objects
	}, nil
}

// Reconcile calls f now and after changes, until it fails or ctx ends. The
// service is healthy once f has succeeded.
func (g *Group) Reconcile(ctx context.Context, f func() error) error {
	for {
		changed := g.Changed()
		if err := f(); err != nil {
			return err
		}
		supervisor.Healthy(ctx)
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Changed is closed by the next change. It is for a service that waits on more than [Group.Reconcile] does.
func (g *Group) Changed() <-chan struct{} { return g.changed.Changed() }

// Wake counts as a change. It may be called from any goroutine.
func (g *Group) Wake() { g.changed.Set(struct{}{}) }

// Close stops the caches and waits for them.
func (g *Group) Close() {
	for _, stop := range g.stops {
		stop()
	}
	g.running.Wait()
}

// WrittenOrOvertaken reports whether a write went through or lost to another. Either is a change, and so
// brings another look.
func WrittenOrOvertaken(err error) bool {
	return err == nil || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err)
}
