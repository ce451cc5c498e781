package update

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/control/consensus"
	"metropolis.local/metropolis/internal/health"
	"metropolis.local/metropolis/internal/system/pid1"
	"metropolis.local/metropolis/internal/system/slots"
	"metropolis.local/metropolis/internal/version"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// reportLastTrial reports how the last trial ended, on a boot that is none.
func (u *Updater) reportLastTrial(ctx context.Context, trial *storedv1.Trial) error {
	if trial.GetAttempt() == "" {
		return nil
	}
	if slots.Slot(trial.GetSlot()) == u.Slots.Running {
		u.report(trial.GetAttempt(), pb.SlotPhase_SLOT_PHASE_KEPT, "")
		return consensus.DropCopy()
	}
	if trial.GetEtcdGuard() == pb.EtcdGuard_ETCD_GUARD_COPY {
		if err := consensus.ReturnToCopy(); err != nil {
			return err
		}
	}
	supervisor.Healthy(ctx)
	why := cmp.Or(trial.GetFailure(), "the trial left no report, as after a panic, a hang or a power cut")
	u.report(trial.GetAttempt(), pb.SlotPhase_SLOT_PHASE_FAILED, fmt.Sprintf("it stays on %s: %s", version.String(), why))
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.Slots.Disarm()
}

// judgeTrial judges the running slot. It returns nil only if it has kept that.
func (u *Updater) judgeTrial(ctx context.Context, trial *storedv1.Trial) error {
	u.report(trial.GetAttempt(), pb.SlotPhase_SLOT_PHASE_ON_TRIAL, "")
	supervisor.Note(ctx, "this slot is on trial")
	err := u.prove(ctx, trial.GetEtcdGuard())
	if err == nil {
		u.mu.Lock()
		err = u.Slots.Keep()
		u.mu.Unlock()
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err != nil {
		supervisor.Log(ctx).Error("falling back", zap.Error(err))
		if err := errors.Join(pid1.FailTrial(err.Error()), u.Machine.GoDown(pid1.Reboot)); err != nil {
			supervisor.Log(ctx).Error("while falling back", zap.Error(err))
		}
		<-ctx.Done()
		return ctx.Err()
	}
	supervisor.Log(ctx).Info(fmt.Sprintf("keeping %s, in slot %s", version.String(), u.Slots.Running))
	supervisor.Note(ctx, "")
	u.report(trial.GetAttempt(), pb.SlotPhase_SLOT_PHASE_KEPT, "")
	return errors.Join(pid1.EndTrial(), consensus.DropCopy())
}

// prove waits until the cluster has stored this boot's report that its roles are up, and the essential
// services are steady. Or it says why that will not happen.
func (u *Updater) prove(ctx context.Context, guard pb.EtcdGuard) error {
	if guard == pb.EtcdGuard_ETCD_GUARD_COPY {
		if err := consensus.Copy(); err != nil {
			return fmt.Errorf("copying etcd's data: %w", err)
		}
	}
	// The other members have proved the roles of one that holds its own back.
	held := guard == pb.EtcdGuard_ETCD_GUARD_HOLD
	if !held {
		supervisor.Healthy(ctx)
	}
	for deadline := time.After(pid1.TrialTimeout); ; {
		heard, applied := u.Uplink.Assignment.Changed(), u.Applied.Changed()
		stored := u.Uplink.Assignment.Get().GetWatched().GetNode().GetStatus()
		rejoined := stored.GetBootId() == u.Uplink.BootID
		if rejoined && (held || stored.GetSettings().GetRunning()) {
			return health.AwaitSteady(ctx, u.Essential...)
		}
		if why := u.Applied.Get().GetFailure(); why != "" {
			return errors.New(why)
		}
		select {
		case <-heard:
		case <-applied:
		case <-deadline:
			return fmt.Errorf("it had not rejoined the cluster after %s", pid1.TrialTimeout)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
