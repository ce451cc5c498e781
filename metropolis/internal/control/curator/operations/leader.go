package operations

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/control/curator/disruption"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/kubernetes/drain"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// poll paces what changes no record: pods that stop, and nodes that fall silent.
	poll = 500 * time.Millisecond
	// kubernetesTimeout bounds one round of work in Kubernetes, which the next takes up.
	kubernetesTimeout = time.Minute
	snapshotTimeout   = 10 * time.Minute
)

// A driver is the leader's work on every operation, for one term. All that matters is in the records,
// so a new leader resumes wherever the last one died, or was itself rebooted.
type driver struct {
	*Engine
	term  store.Term
	steps map[stepID]*stepWork
}

type stepID struct {
	attempt string
	step    pb.TurnStep
}

type stepWork struct {
	began    time.Time
	drain    drain.Drain
	obstacle string
	warnings []string
}

// Drive returns the leader's service for one term.
func (e *Engine) Drive(term store.Term) supervisor.Service {
	d := &driver{Engine: e, term: term}
	return func(ctx context.Context) error {
		supervisor.Start(ctx, "rollout", d.rollOut)
		supervisor.Start(ctx, "snapshot", d.snapshotFirst)
		supervisor.Healthy(ctx)
		return e.store.AtEachChange(ctx, func() (time.Duration, error) {
			active := slices.DeleteFunc(store.Read(e.store, stepwise), func(op *pb.Operation) bool { return !isActive(op) })
			if len(active) == 0 {
				return 0, nil
			}
			return poll, d.round(ctx, active)
		})
	}
}

// stepwise returns the operations that have turns: the oldest first, and then any update.
func stepwise(r *store.Records) []*pb.Operation {
	ops := slices.SortedFunc(maps.Values(r.Operations), func(a, b *pb.Operation) int {
		return cmp.Or(a.GetStarted().AsTime().Compare(b.GetStarted().AsTime()), cmp.Compare(a.GetId(), b.GetId()))
	})
	if r.Update != nil {
		ops = append(ops, updateAsOperation(r.Update))
	}
	return ops
}

// find returns the operation with turns that has an ID, or nil.
func find(r *store.Records, id string) *pb.Operation {
	if id == store.UpdateID && r.Update != nil {
		return updateAsOperation(r.Update)
	}
	return r.Operations[id]
}

// put stores an operation in whichever record is its own.
func put(r *store.Records, b *store.Batch, op *pb.Operation) {
	if op.GetId() == store.UpdateID {
		b.PutUpdate(withProgress(r.Update, op))
	} else {
		b.PutOperation(op)
	}
}

func (d *driver) round(ctx context.Context, active []*pb.Operation) error {
	// Kubernetes cannot check the term, so this is as close as a fence can get. A cordon that slips
	// through is lifted by the controllers, and an eviction still keeps to its budget.
	fencing, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	if err := d.store.CheckTerm(fencing, d.term); err != nil {
		return err
	}
	d.work(ctx, active)
	o := d.observe(ctx)
	for _, seen := range active {
		var next *pb.Operation
		err := d.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
			if next = nil; !proto.Equal(find(r, seen.GetId()), seen) {
				return nil // The findings are of another record. The next round has this one.
			}
			p := &pass{r: r, b: b, o: o, op: proto.CloneOf(seen)}
			p.advance(func(turn *pb.Turn) findings {
				work := d.steps[stepID{turn.GetAttempt(), turn.GetStep()}]
				return findings{age: time.Since(work.began), obstacle: work.obstacle, warnings: work.warnings, dead: work.drain.Dead}
			})
			if next = p.op; differs(r, seen, next) {
				put(r, b, next)
			}
			return nil
		}, d.term)
		if err != nil {
			return err
		}
		if next != nil {
			d.announce(ctx, seen, next)
		}
	}
	return nil
}

// differs looks only at what the operation's record holds.
func differs(r *store.Records, before, after *pb.Operation) bool {
	if before.GetId() == store.UpdateID {
		return !proto.Equal(r.Update, withProgress(r.Update, after))
	}
	return !proto.Equal(before, after)
}

func (e *Engine) observe(ctx context.Context) disruption.Observation {
	return disruption.Observation{Health: e.liveness.Health, Alive: e.liveness.ProbeMembers(ctx)}
}

// snapshotFirst is the service that takes the snapshot before an update's first node.
func (d *driver) snapshotFirst(ctx context.Context) error {
	supervisor.Healthy(ctx)
	return d.store.AtEachChange(ctx, func() (time.Duration, error) {
		seen := store.Read(d.store, func(r *store.Records) *pb.Update { return r.Update })
		if seen.GetState() != pb.UpdateState_UPDATE_STATE_RUNNING || seen.GetSnapshotDone() {
			return 0, nil
		}
		taking, cancel := context.WithTimeout(ctx, snapshotTimeout)
		defer cancel()
		failure := d.snapshot(taking)
		return 0, d.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
			next := proto.CloneOf(r.Update)
			if next.GetBundleId() != seen.GetBundleId() || next.GetState() != pb.UpdateState_UPDATE_STATE_RUNNING {
				return nil
			}
			if next.SnapshotDone = failure == nil; failure != nil {
				next.State, next.Failure = pb.UpdateState_UPDATE_STATE_HALTED, "the snapshot that comes first could not be taken: "+failure.Error()
			}
			b.PutUpdate(next)
			return nil
		}, d.term)
	})
}

// announce records the events of an operation's step.
func (d *driver) announce(ctx context.Context, before, after *pb.Operation) {
	tell := func(nodeID, message string) {
		supervisor.Log(ctx).Info(message)
		d.store.RecordUpkeep(ctx, nodeID, message)
	}
	for _, turn := range after.GetTurns() {
		acted := slices.ContainsFunc(before.GetTurns(), func(was *pb.Turn) bool { return was.GetNodeId() == turn.GetNodeId() && store.IsActing(was) })
		switch {
		case acted || !store.IsActing(turn):
		case after.GetId() == store.UpdateID:
			tell(turn.GetNodeId(), fmt.Sprintf("%s reboots to try %s", turn.GetName(), after.GetSubject()))
		default:
			tell(turn.GetNodeId(), fmt.Sprintf("%s goes down for the operation %s", turn.GetName(), after.GetId()))
		}
	}
	name := "the operation " + after.GetId()
	if after.GetId() == store.UpdateID {
		name = "the update to " + after.GetSubject()
	}
	switch {
	case after.GetState() == before.GetState():
	case after.GetState() == done:
		tell("", name+" is done")
	case after.GetState() == halted:
		tell("", name+" has halted: "+after.GetFailure())
	}
}
