package curator

import (
	"context"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/kubernetes/drain"
	"metropolis.local/metropolis/internal/version"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// updatePoll paces what changes no record: pods that stop, and nodes that fall silent.
	updatePoll = time.Second
	// kubernetesTimeout bounds one round of work in Kubernetes, which the next takes up.
	kubernetesTimeout = time.Minute
	snapshotTimeout   = 10 * time.Minute
)

// updater is the leader's work of taking the nodes through an update. All that matters is in the
// update's record, so a new leader resumes wherever the last one died, or was itself rebooted.
type updater struct {
	*server
	term  clientv3.Cmp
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
}

func (u *updater) run(ctx context.Context) error {
	supervisor.Healthy(ctx)
	return u.store.atEachChange(ctx, func() (time.Duration, error) {
		update := read(u.store, func(r *records) *pb.Update { return r.update })
		if update.GetState() != pb.UpdateState_UPDATE_STATE_RUNNING && len(update.GetTurns()) == 0 {
			return 0, nil
		}
		return updatePoll, u.round(ctx, update)
	})
}

func (u *updater) round(ctx context.Context, seen *pb.Update) error {
	if !seen.GetSnapshotDone() {
		return u.snapshot(ctx, seen)
	}
	u.work(ctx, seen.GetTurns())
	o := u.outlook(ctx)
	var next *pb.Update
	err := u.store.edit(ctx, func(r *records, b *batch) error {
		if next = nil; !proto.Equal(r.update, seen) {
			return nil // The findings are of another record. The next round has this one.
		}
		next = r.advanceUpdate(o, func(turn *pb.Turn) findings {
			work := u.steps[stepID{turn.GetAttempt(), turn.GetStep()}]
			return findings{age: time.Since(work.began), obstacle: work.obstacle}
		})
		if !proto.Equal(next, seen) {
			b.put(updateKey, next)
		}
		if next.GetState() == pb.UpdateState_UPDATE_STATE_DONE {
			r.raiseKubernetes(b, version.Minor(next.GetRelease().GetKubernetes()))
		}
		return nil
	}, u.term)
	if err == nil && next != nil {
		u.announce(ctx, seen, next)
	}
	return err
}

// raiseKubernetes lets the controllers behave as the minor version that they all have now. That
// restarts each, so it is a rollout of settings.
func (r *records) raiseKubernetes(b *batch, minor string) {
	if _, settings := r.wished(); settings.GetKubernetesMinor() != minor {
		settings = proto.CloneOf(settings)
		settings.KubernetesMinor = minor
		b.put(clusterKey, r.withRollout(settings))
	}
}

func (u *updater) snapshot(ctx context.Context, seen *pb.Update) error {
	var failure error
	if plan, on := u.snapshotPlan(0); on && plan.keep > 0 {
		taking, cancel := context.WithTimeout(ctx, snapshotTimeout)
		defer cancel()
		failure = u.snapshotRequests.Take(taking)
	}
	next := proto.CloneOf(seen)
	if next.SnapshotDone = failure == nil; failure != nil {
		halt(next, "the snapshot that comes first could not be taken: "+failure.Error())
	}
	return u.store.edit(ctx, func(r *records, b *batch) error {
		if proto.Equal(r.update, seen) {
			b.put(updateKey, next)
		}
		return nil
	}, u.term)
}

// work does what it can in Kubernetes for each turn, and notes what is left.
func (u *updater) work(ctx context.Context, turns []*pb.Turn) {
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	kube := u.kubernetes(ctx)
	defer kube.close()
	steps := map[stepID]*stepWork{}
	var calls sync.WaitGroup
	for _, turn := range turns {
		id := stepID{turn.GetAttempt(), turn.GetStep()}
		work := u.steps[id]
		if work == nil {
			work = &stepWork{began: time.Now(), drain: drain.Drain{Node: turn.GetName(), Warn: func(text string) { supervisor.Log(ctx).Warn(text) }}}
		}
		steps[id], work.obstacle = work, ""
		if read(u.store, func(r *records) bool { return r.needsKubernetes(turn) }) {
			calls.Go(func() { work.obstacle = kube.drainOrUncordon(ctx, turn, &work.drain) })
		}
	}
	calls.Wait()
	u.steps = steps
}

// needsKubernetes reports whether a turn's step has work there. The only worker is not drained,
// since its pods have nowhere to go. With no controller, no one could evict them.
func (r *records) needsKubernetes(turn *pb.Turn) bool {
	controllers := false
	for _, node := range r.nodes {
		controllers = controllers || node.GetRoles().GetKubernetesController() != nil
	}
	step := turn.GetStep()
	return controllers && r.nodes[turn.GetNodeId()].GetRoles().GetKubernetesWorker() != nil &&
		(step == pb.TurnStep_TURN_STEP_UNCORDON || step == pb.TurnStep_TURN_STEP_DRAIN && r.workers() > 1)
}

func (s *server) outlook(ctx context.Context) outlook {
	return outlook{health: s.health, alive: s.callRoll(ctx)}
}

func (u *updater) announce(ctx context.Context, before, after *pb.Update) {
	to := after.GetRelease().GetVersion()
	tell := func(nodeID, message string) {
		supervisor.Log(ctx).Info(message)
		u.recordUpkeep(ctx, nodeID, message)
	}
	for _, turn := range after.GetTurns() {
		if boot := pb.TurnStep_TURN_STEP_BOOT; turn.GetStep() == boot && turnOf(before, turn.GetNodeId()).GetStep() != boot {
			tell(turn.GetNodeId(), fmt.Sprintf("%s reboots to try %s", turn.GetName(), to))
		}
	}
	switch {
	case after.GetState() == before.GetState():
	case after.GetState() == pb.UpdateState_UPDATE_STATE_DONE:
		tell("", fmt.Sprintf("the update to %s is done", to))
	case after.GetState() == pb.UpdateState_UPDATE_STATE_HALTED:
		tell("", fmt.Sprintf("the update to %s has halted: %s", to, after.GetFailure()))
	}
}
