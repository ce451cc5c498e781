package operations

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/control/curator/disruption"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/system/bundle"
	"metropolis.local/metropolis/internal/version"
	pb "metropolis.local/proto/metropolis/v1"
)

// updateAsOperation and withProgress carry an update between its own record and the steps that all operations share.
func updateAsOperation(u *pb.Update) *pb.Operation {
	return &pb.Operation{
		Id: store.UpdateID, Kind: pb.OperationKind_OPERATION_KIND_UPDATE, State: pb.OperationState(u.GetState()), Subject: u.GetRelease().GetVersion(),
		Failure: u.GetFailure(), Waiting: u.GetWaiting(), Turns: u.GetTurns(), BatchSize: u.GetBatchSize(),
	}
}

func withProgress(u *pb.Update, op *pb.Operation) *pb.Update {
	u = proto.CloneOf(u)
	u.State, u.Failure, u.Waiting, u.Turns = pb.UpdateState(op.GetState()), op.GetFailure(), op.GetWaiting(), op.GetTurns()
	return u
}

// update is the procedure of an update.
type update struct{ *pass }

func (u update) margin() disruption.Margin { return disruption.EveryMember }

func (u update) nextBatch() ([]*pb.Node, hindrance) {
	release := u.r.Update.GetRelease()
	if !u.r.Update.GetSnapshotDone() {
		return nil, waitFor("taking a snapshot")
	}
	batches := remainderOf(u.r, withProgress(u.r.Update, u.op), u.o.Health).batches
	// Controllers come first. No other kubelet may be newer than the apiservers behave.
	if minor := version.Minor(release.GetKubernetes()); len(batches) == 0 || batches[0][0].GetRoles().GetKubernetesController() == nil {
		raiseKubernetes(u.r, u.b, minor)
		if len(batches) > 0 && u.r.Cluster.GetSettings().GetKubernetesMinor() != minor {
			return nil, waitFor("the controllers are taking on Kubernetes " + minor)
		}
	}
	if len(batches) == 0 {
		return nil, hindrance{}
	}
	for _, node := range batches[0] {
		if u.o.Health(node.GetId()) != pb.Health_HEALTH_HEALTHY {
			return nil, waitFor("no heartbeat has come from " + node.GetName())
		}
		// One that has joined since the start has not been checked.
		if err := version.CheckUpdate(u.r.Statuses[node.GetId()].GetRelease(), release); err != nil {
			return nil, failWith(fmt.Sprintf("%s cannot take this bundle: %v", node.GetName(), err))
		}
	}
	return batches[0], hindrance{}
}

// raiseKubernetes lets the controllers behave as the minor version that they all have now. That
// restarts each, so it is a rollout of settings.
func raiseKubernetes(r *store.Records, b *store.Batch, minor string) {
	if _, settings := r.DesiredSettings(); settings.GetKubernetesMinor() != minor {
		settings = proto.CloneOf(settings)
		settings.KubernetesMinor = minor
		cluster := withRollout(r, settings)
		cluster.Rollout.Paused = r.Cluster.GetRollout().GetPaused()
		b.PutCluster(cluster)
	}
}

// slotReport returns what a node has said of its slots in this turn, or nil.
func slotReport(r *store.Records, turn *pb.Turn) *pb.SlotStatus {
	if latest := r.Statuses[turn.GetNodeId()].GetSlot(); latest.GetAttempt() == turn.GetAttempt() {
		return latest
	}
	return nil
}

func (u update) prepared(turn *pb.Turn) hindrance {
	switch report := slotReport(u.r, turn); {
	case report.GetPhase() == pb.SlotPhase_SLOT_PHASE_FAILED:
		return failWith(report.GetFailure())
	case u.o.Dead(turn.GetNodeId()):
		return failWith("its heartbeats stopped before it was to reboot")
	case report.GetPhase() != pb.SlotPhase_SLOT_PHASE_WRITTEN:
		return waitFor("it is writing its idle slot")
	}
	return hindrance{}
}

func (u update) act(turn *pb.Turn) (pb.TurnStep, hindrance) {
	turn.EtcdGuard = etcdGuard(u.r, u.r.Nodes[turn.GetNodeId()], u.r.Update.GetRelease())
	return pb.TurnStep_TURN_STEP_BOOT, hindrance{}
}

func (u update) verify(turn *pb.Turn) hindrance {
	switch report, runs := slotReport(u.r, turn), u.r.Statuses[turn.GetNodeId()].GetVersion(); {
	case report.GetPhase() == pb.SlotPhase_SLOT_PHASE_FAILED:
		return failWith(report.GetFailure())
	case report.GetPhase() == pb.SlotPhase_SLOT_PHASE_ON_TRIAL:
		return waitFor("its new slot is on trial")
	case report.GetPhase() != pb.SlotPhase_SLOT_PHASE_KEPT:
		return waitFor("it is rebooting")
	case runs != u.r.Update.GetRelease().GetVersion():
		return failWith("the bundle's root file system calls itself " + runs)
	case !disruption.RunsRoles(u.r, u.r.Nodes[turn.GetNodeId()]):
		return waitFor("its roles are starting")
	}
	return hindrance{}
}

// StartUpdate checks that the cluster can take a bundle now. Unless this is a dry run, it stores the update.
func (e *Engine) StartUpdate(ctx context.Context, manifest *bundle.Manifest, batchSize uint32, dryRun bool) (*pb.StartUpdateResponse, error) {
	var response pb.StartUpdateResponse
	o := e.observe(ctx)
	return &response, e.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		next, err := newUpdate(r, manifest, batchSize, o)
		if err != nil {
			return status.Error(codes.FailedPrecondition, err.Error())
		}
		if response.Update, response.Plan = next, describePlan(r, next, o.Health); !dryRun && next != r.Update {
			b.PutUpdate(next)
		}
		return nil
	})
}

// DescribeUpdate returns the latest update, if there is one, and what it has left to do.
func (e *Engine) DescribeUpdate() *pb.GetUpdateResponse {
	return store.Read(e.store, func(r *store.Records) *pb.GetUpdateResponse {
		if r.Update == nil {
			return &pb.GetUpdateResponse{}
		}
		return &pb.GetUpdateResponse{Update: r.Update, Plan: describePlan(r, r.Update, e.liveness.Health)}
	})
}
