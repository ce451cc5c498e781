package operations

import (
	"context"
	"fmt"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/control/curator/kubeclient"
	"metropolis.local/metropolis/internal/control/curator/store"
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
}

// DriveUpdates returns the leader's service for one term.
func (e *Engine) DriveUpdates(term store.Term) supervisor.Service {
	return (&updater{Engine: e, term: term}).run
}

func (u *updater) run(ctx context.Context) error {
	supervisor.Healthy(ctx)
	return u.store.AtEachChange(ctx, func() (time.Duration, error) {
		update := store.Read(u.store, func(r *store.Records) *pb.Update { return r.Update })
		if update.GetState() != pb.UpdateState_UPDATE_STATE_RUNNING && len(update.GetTurns()) == 0 {
			return 0, nil
		}
		return updatePoll, u.round(ctx, update)
	})
}

func (u *updater) round(ctx context.Context, seen *pb.Update) error {
	if !seen.GetSnapshotDone() {
		return u.takeSnapshot(ctx, seen)
	}
	u.work(ctx, seen.GetTurns())
	o := u.observe(ctx)
	var next *pb.Update
	err := u.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		if next = nil; !proto.Equal(r.Update, seen) {
			return nil // The findings are of another record. The next round has this one.
		}
		next = advanceUpdate(r, o, func(turn *pb.Turn) findings {
			work := u.steps[stepID{turn.GetAttempt(), turn.GetStep()}]
			return findings{age: time.Since(work.began), obstacle: work.obstacle}
		})
		if !proto.Equal(next, seen) {
			b.PutUpdate(next)
		}
		if next.GetState() == pb.UpdateState_UPDATE_STATE_DONE {
			raiseKubernetes(r, b, version.Minor(next.GetRelease().GetKubernetes()))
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
func raiseKubernetes(r *store.Records, b *store.Batch, minor string) {
	if _, settings := r.DesiredSettings(); settings.GetKubernetesMinor() != minor {
		settings = proto.CloneOf(settings)
		settings.KubernetesMinor = minor
		b.PutCluster(withRollout(r, settings))
	}
}

func (u *updater) takeSnapshot(ctx context.Context, seen *pb.Update) error {
	taking, cancel := context.WithTimeout(ctx, snapshotTimeout)
	defer cancel()
	failure := u.snapshot(taking)
	next := proto.CloneOf(seen)
	if next.SnapshotDone = failure == nil; failure != nil {
		halt(next, "the snapshot that comes first could not be taken: "+failure.Error())
	}
	return u.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		if proto.Equal(r.Update, seen) {
			b.PutUpdate(next)
		}
		return nil
	}, u.term)
}

// work does what it can in Kubernetes for each turn, and notes what is left.
func (u *updater) work(ctx context.Context, turns []*pb.Turn) {
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	link := u.kubernetes.Open(ctx)
	defer link.Close()
	steps := map[stepID]*stepWork{}
	var calls sync.WaitGroup
	for _, turn := range turns {
		id := stepID{turn.GetAttempt(), turn.GetStep()}
		work := u.steps[id]
		if work == nil {
			work = &stepWork{began: time.Now(), drain: drain.Drain{Node: turn.GetName(), Warn: func(text string) { supervisor.Log(ctx).Warn(text) }}}
		}
		steps[id], work.obstacle = work, ""
		if store.Read(u.store, func(r *store.Records) bool { return needsKubernetes(r, turn) }) {
			calls.Go(func() { work.obstacle = drainOrUncordon(ctx, link, turn, &work.drain) })
		}
	}
	calls.Wait()
	u.steps = steps
}

// needsKubernetes reports whether a turn's step has work there. The only worker is not drained,
// since its pods have nowhere to go. With no controller, no one could evict them.
func needsKubernetes(r *store.Records, turn *pb.Turn) bool {
	controllers := false
	for _, node := range r.Nodes {
		controllers = controllers || node.GetRoles().GetKubernetesController() != nil
	}
	step := turn.GetStep()
	return controllers && r.Nodes[turn.GetNodeId()].GetRoles().GetKubernetesWorker() != nil &&
		(step == pb.TurnStep_TURN_STEP_UNCORDON || step == pb.TurnStep_TURN_STEP_DRAIN && countWorkers(r) > 1)
}

func (e *Engine) observe(ctx context.Context) observation {
	return observation{health: e.liveness.Health, alive: e.liveness.ProbeMembers(ctx)}
}

func (u *updater) announce(ctx context.Context, before, after *pb.Update) {
	to := after.GetRelease().GetVersion()
	tell := func(nodeID, message string) {
		supervisor.Log(ctx).Info(message)
		u.store.RecordUpkeep(ctx, nodeID, message)
	}
	for _, turn := range after.GetTurns() {
		if boot := pb.TurnStep_TURN_STEP_BOOT; turn.GetStep() == boot && store.TurnOf(before, turn.GetNodeId()).GetStep() != boot {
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

// drainOrUncordon makes one attempt at a turn's step, and says what is left of it.
func drainOrUncordon(ctx context.Context, link *kubeclient.Link, turn *pb.Turn, d *drain.Drain) (obstacle string) {
	client, err := link.Client()
	switch {
	case err != nil:
	case turn.GetStep() == pb.TurnStep_TURN_STEP_DRAIN:
		obstacle, err = d.Step(ctx, client)
	default:
		err = drain.Uncordon(ctx, client, turn.GetName())
	}
	if err != nil {
		return "Kubernetes fails: " + err.Error()
	}
	return obstacle
}
