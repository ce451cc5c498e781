package floating

import (
	"context"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"metropolis.local/pkg/supervisor"
)

// errOvertaken says that the Lease is no longer as it was last seen.
var errOvertaken = errors.New("someone else changed the lease")

// awaitTurn returns a version of the Lease that this node may replace: one that
// is free, its own, or has stood for its whole duration.
func (a Address) awaitTurn(ctx context.Context, link link) (*coordinationv1.Lease, error) {
	lease, err := a.get(ctx)
	if apierrors.IsNotFound(err) {
		return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: a.LeaseName}}, nil
	}
	if err != nil || !a.taken(lease) {
		return lease, err
	}
	if err := link.remove(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changes, err := a.Leases.Watch(ctx, metav1.ListOptions{
		FieldSelector:   fields.OneTermEqualSelector(metav1.ObjectNameField, a.LeaseName).String(),
		ResourceVersion: lease.ResourceVersion,
	})
	if err != nil {
		return nil, fmt.Errorf("watching the lease %s: %w", a.LeaseName, err)
	}
	defer changes.Stop()
	return a.outwait(ctx, lease, changes.ResultChan())
}

// outwait follows another node's Lease until it is released or expires. Missing
// a change does no harm, since a claim on any version but the latest fails.
func (a Address) outwait(ctx context.Context, lease *coordinationv1.Lease, changes <-chan watch.Event) (*coordinationv1.Lease, error) {
	expiry := time.NewTimer(durationOf(lease))
	defer expiry.Stop()
	for a.taken(lease) {
		supervisor.Note(ctx, fmt.Sprintf("%s holds %s", holderOf(lease), a.IP))
		supervisor.Healthy(ctx)
		select {
		case change := <-changes:
			switch change.Type {
			case watch.Added, watch.Modified:
				if next, ok := change.Object.(*coordinationv1.Lease); ok {
					lease = next
					expiry.Reset(durationOf(lease))
				}
			case watch.Deleted:
				// Its holder still has the address, so the timer runs on.
			default:
				changes = nil // the watch has ended
			}
		case <-expiry.C:
			return lease, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return lease, nil
}

// renew is claim, but if the write fails, it is enough that the Lease still names this node.
func (a Address) renew(ctx context.Context, lease *coordinationv1.Lease, duration time.Duration, deadline time.Time) (*coordinationv1.Lease, error) {
	// The address still has its last lifetime, within which the read must fit too.
	renewed, err := a.claim(ctx, lease, duration, time.Now().Add(time.Until(deadline)/2))
	if err == nil || errors.Is(err, errOvertaken) {
		return renewed, err
	}
	if stored, readErr := a.get(ctx); readErr == nil && holderOf(stored) == a.Holder {
		return stored, nil
	}
	return nil, err
}

// claim replaces lease with one that this node holds for duration, and gives up at deadline.
func (a Address) claim(ctx context.Context, lease *coordinationv1.Lease, duration time.Duration, deadline time.Time) (*coordinationv1.Lease, error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	lease, now := lease.DeepCopy(), metav1.NowMicro()
	if holderOf(lease) != a.Holder {
		lease.Spec.HolderIdentity, lease.Spec.AcquireTime = &a.Holder, &now
	}
	lease.Spec.RenewTime = &now
	lease.Spec.LeaseDurationSeconds = new(int32(duration / time.Second))

	var err error
	if lease.ResourceVersion == "" {
		lease, err = a.Leases.Create(ctx, lease, metav1.CreateOptions{})
	} else if lease, err = a.Leases.Update(ctx, lease, metav1.UpdateOptions{}); apierrors.IsNotFound(err) {
		return nil, errOvertaken
	}
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		return nil, errOvertaken
	}
	if err != nil {
		return nil, fmt.Errorf("claiming the lease %s: %w", a.LeaseName, err)
	}
	return lease, nil
}

// release frees the Lease if this node holds it.
func (a Address) release(ctx context.Context) error {
	// A renewal that was cancelled in flight can still land.
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		lease, err := a.get(ctx)
		if apierrors.IsNotFound(err) {
			return nil
		}
		if err != nil || holderOf(lease) != a.Holder {
			return err
		}
		lease.Spec.HolderIdentity = nil
		if _, err := a.Leases.Update(ctx, lease, metav1.UpdateOptions{}); err != nil {
			return fmt.Errorf("releasing the lease %s: %w", a.LeaseName, err)
		}
		return nil
	})
}

func (a Address) get(ctx context.Context) (*coordinationv1.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, leaseDuration)
	defer cancel()
	lease, err := a.Leases.Get(ctx, a.LeaseName, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("reading the lease %s: %w", a.LeaseName, err)
	}
	return lease, nil
}

func (a Address) taken(lease *coordinationv1.Lease) bool {
	return holderOf(lease) != "" && holderOf(lease) != a.Holder
}

func holderOf(lease *coordinationv1.Lease) string {
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

// durationOf takes the holder's word if that is longer, as it is for one that had no rival.
func durationOf(lease *coordinationv1.Lease) time.Duration {
	return max(leaseDuration, time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second)
}
