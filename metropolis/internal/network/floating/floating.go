// Package floating keeps an IPv4 address on one of several nodes that share a link.
//
// The node that holds a Kubernetes Lease has the address. A holder that freezes
// cannot give it up, and its kernel goes on answering ARP, so the kernel is told
// when to drop it. Each renewal moves that moment, and it always comes before
// anyone else may take the Lease:
//
//	holder   renewal begins ───── 5.5 s ─────► the address has lapsed
//	others       renewal seen ───────── 7 s ─────────► the Lease may be taken
//
// Each node measures with its own monotonic clock, so clocks need not agree.
// A node with no rival takes the Lease for longer, since nobody gains if it lapses.
//
// A holder whose renewal fails keeps the address for as long as it can read that the Lease is still its
// own. While etcd takes no writes, nobody else could take over.
package floating

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"go.uber.org/zap"
	coordinationv1 "k8s.io/api/coordination/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"metropolis.local/pkg/supervisor"
)

const (
	leaseDuration, renewInterval         = 7 * time.Second, time.Second
	soleLeaseDuration, soleRenewInterval = 20 * time.Second, 5 * time.Second
	// An address lapses this much before its Lease, since the kernel can be a second late to drop it.
	lapseMargin    = 1500 * time.Millisecond
	releaseTimeout = 2 * time.Second
	// A new holder announces itself after this many renewals, in case one is lost.
	announcements = 3
)

// Address is one node's bid for a floating address.
type Address struct {
	IP          netip.Addr // the address that floats
	NodeAddress netip.Addr // IP goes on the link that has this one

	// Leases should reach the API through whatever IP leads to, so that a node
	// that cannot serve cannot renew either.
	Leases    coordinationclient.LeaseInterface
	LeaseName string
	Holder    string // unique to this node, and the same after a restart

	// Alone, if set, reports whether no other node bids. A wrong yes only delays a takeover.
	Alone func() bool
}

// Run contends for the address until ctx ends, and then gives it up. It is a
// supervisor service, healthy once it has the address or knows who does.
func (a Address) Run(ctx context.Context) error {
	if !a.IP.Is4() {
		return fmt.Errorf("the floating address %s is not an IPv4 address", a.IP)
	}
	// A failure of the child leaves the address to its lifetime, so that a brief
	// outage of the API does not move it.
	contender := supervisor.Start(ctx, "lease", a.contend)
	if contender.Ready(ctx) == nil {
		supervisor.Healthy(ctx)
	}
	<-ctx.Done()
	contender.Stop()

	link, err := findLink(a.NodeAddress, a.IP)
	if err != nil {
		return err
	}
	if err := link.hangUp(); err != nil {
		supervisor.Log(ctx).Warn("clients will have to time out", zap.Error(err))
	}
	if err := link.remove(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	return a.release(ctx)
}

// contend alternates between waiting for the Lease and holding it.
func (a Address) contend(ctx context.Context) error {
	link, err := findLink(a.NodeAddress, a.IP)
	if err != nil {
		return err
	}
	for {
		lease, err := a.awaitTurn(ctx, link)
		if err != nil {
			return err
		}
		if err := a.hold(ctx, link, lease); !errors.Is(err, errOvertaken) {
			return err
		}
	}
}

// hold takes lease and renews it, with the address, until that fails.
func (a Address) hold(ctx context.Context, link link, lease *coordinationv1.Lease) error {
	// The address may still have the lifetime that it was last given, which the Lease must outlast.
	var last time.Duration
	if holderOf(lease) == a.Holder {
		last = durationOf(lease)
	}
	ticker := time.NewTicker(renewInterval)
	defer ticker.Stop()
	for renewals := 0; ; renewals++ {
		began, duration := time.Now(), a.duration()
		lapse := began.Add(duration - lapseMargin)
		var err error
		if lease, err = a.renew(ctx, lease, max(duration, last), lapse); err != nil {
			return err
		}
		if err := link.add(lapse); err != nil {
			return err
		}
		last = duration
		if renewals < announcements {
			if err := link.announce(); err != nil {
				return err
			}
		}
		if renewals == 0 {
			supervisor.Log(ctx).Info("holding the address", zap.Stringer("address", a.IP))
			supervisor.Note(ctx, "holds "+a.IP.String())
			supervisor.Healthy(ctx)
		}
		for due := false; !due; {
			select {
			case <-ticker.C:
				due = min(last, a.duration()) == leaseDuration || time.Since(began) >= soleRenewInterval
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

func (a Address) duration() time.Duration {
	if a.Alone != nil && a.Alone() {
		return soleLeaseDuration
	}
	return leaseDuration
}
