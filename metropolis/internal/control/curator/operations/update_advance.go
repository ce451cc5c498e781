package operations

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/version"
	pb "metropolis.local/proto/metropolis/v1"
)

// stepTimeout is how long a turn may stay at one step, by the leader's clock. It leaves a server
// time for two boots and a trial.
const stepTimeout = 30 * time.Minute

// findings is what the leader has seen of a turn at one step.
type findings struct {
	age time.Duration
	// obstacle is what keeps the step's work in Kubernetes from being done, or is empty if it is.
	obstacle string
}

// advanceUpdate returns the update's next record. It changes nothing else, and is all the rules of a turn:
//
//	write ─► drain ─► boot ─► uncordon
//	  └────────┴────────────────┘ on a failure, a pause or an abort
func advanceUpdate(r *store.Records, o observation, found func(*pb.Turn) findings) *pb.Update {
	u := proto.CloneOf(r.Update)
	u.Turns, u.Waiting = nil, ""
	for _, turn := range r.Update.GetTurns() {
		if step := nextStep(r, u, turn, o, found(turn)); step != pb.TurnStep_TURN_STEP_UNSPECIFIED {
			turn = proto.CloneOf(turn)
			if step == pb.TurnStep_TURN_STEP_BOOT && turn.GetStep() != step {
				turn.EtcdGuard = etcdGuard(r, r.Nodes[turn.GetNodeId()], u.GetRelease())
			}
			turn.Step, u.Turns = step, append(u.Turns, turn)
		}
	}
	if u.GetState() != pb.UpdateState_UPDATE_STATE_RUNNING || len(u.GetTurns()) > 0 || !u.GetSnapshotDone() {
		return u
	}
	if u.Waiting = whyNoReboot(r, o, nil); u.Waiting != "" {
		return u
	}
	batches := remainderOf(r, u, o.health).batches
	if len(batches) == 0 {
		u.State = pb.UpdateState_UPDATE_STATE_DONE
		return u
	}
	for _, node := range batches[0] {
		if o.health(node.GetId()) != pb.Health_HEALTH_HEALTHY {
			u.Turns, u.Waiting = nil, "a heartbeat from "+node.GetName()
			return u
		}
		// One that has joined since the start has not been checked.
		if err := version.CheckUpdate(r.Statuses[node.GetId()].GetRelease(), u.GetRelease()); err != nil {
			u.Turns = nil
			halt(u, fmt.Sprintf("%s cannot take this bundle: %v", node.GetName(), err))
			return u
		}
		u.Turns = append(u.Turns, &pb.Turn{
			NodeId: node.GetId(), Name: node.GetName(), Attempt: rand.Text(), Step: pb.TurnStep_TURN_STEP_WRITE,
		})
	}
	return u
}

// nextStep returns no step when the turn is over. It notes in u a failure, or what it waits for.
func nextStep(r *store.Records, u *pb.Update, turn *pb.Turn, o observation, found findings) pb.TurnStep {
	const uncordon = pb.TurnStep_TURN_STEP_UNCORDON
	node, step := r.Nodes[turn.GetNodeId()], turn.GetStep()
	var report *pb.SlotStatus
	if latest := r.Statuses[turn.GetNodeId()].GetSlot(); latest.GetAttempt() == turn.GetAttempt() {
		report = latest
	}
	fail := func(why string) pb.TurnStep {
		halt(u, turn.GetName()+": "+why)
		return uncordon
	}
	wait := func(why string) pb.TurnStep {
		if found.age > stepTimeout {
			return fail(fmt.Sprintf("gave up after %s: %s", stepTimeout, why))
		}
		u.Waiting = cmp.Or(u.GetWaiting(), turn.GetName()+": "+why)
		return step
	}

	switch {
	case node == nil, step == uncordon && found.obstacle == "":
		return pb.TurnStep_TURN_STEP_UNSPECIFIED
	case step == uncordon:
		return wait(found.obstacle)
	case report.GetPhase() == pb.SlotPhase_SLOT_PHASE_FAILED:
		return fail(report.GetFailure())
	case step == pb.TurnStep_TURN_STEP_BOOT:
		switch runs := r.Statuses[node.GetId()].GetVersion(); {
		case report.GetPhase() == pb.SlotPhase_SLOT_PHASE_ON_TRIAL:
			return wait("its new slot is on trial")
		case report.GetPhase() != pb.SlotPhase_SLOT_PHASE_KEPT:
			return wait("it is rebooting")
		case runs != u.GetRelease().GetVersion():
			return fail("the bundle's root file system calls itself " + runs)
		case !runsRoles(r, node):
			return wait("its roles are starting")
		}
		return uncordon
	case u.GetState() != pb.UpdateState_UPDATE_STATE_RUNNING:
		return uncordon
	case o.health(node.GetId()) == pb.Health_HEALTH_HEARTBEAT_TIMEOUT:
		return fail("its heartbeats stopped before it was to reboot")
	case step == pb.TurnStep_TURN_STEP_WRITE && report.GetPhase() != pb.SlotPhase_SLOT_PHASE_WRITTEN:
		return wait("it is writing its idle slot")
	case step == pb.TurnStep_TURN_STEP_WRITE:
		return pb.TurnStep_TURN_STEP_DRAIN
	case found.obstacle != "":
		return wait(found.obstacle)
	case node.GetSeat() != nil && len(r.Update.GetTurns()) > 1:
		return uncordon // It has become a member since its batch began, and gets a turn of its own.
	}
	if why := whyNoReboot(r, o, turn); why != "" {
		return wait(why)
	}
	return pb.TurnStep_TURN_STEP_BOOT
}

// halt keeps the first cause. An update that was aborted stays so.
func halt(u *pb.Update, why string) {
	u.Failure = cmp.Or(u.GetFailure(), why)
	if store.UnderWay(u) {
		u.State = pb.UpdateState_UPDATE_STATE_HALTED
	}
}
