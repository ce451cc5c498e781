package operations

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/curator/disruption"
	"metropolis.local/metropolis/internal/control/curator/membership"
	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

// However reboots, outages, pauses and drains interleave, no node goes down undrained, no member goes
// down that the quorum needs, one operation acts at a time, and each ends.
func TestOverlappingRebootsAreSafeAndEnd(t *testing.T) {
	const reboot = pb.OperationKind_OPERATION_KIND_REBOOT
	for seed := range uint64(40) {
		random, f := rand.New(rand.NewPCG(seed, 0)), newFleet(3, 3)
		ids := slices.Sorted(maps.Keys(f.Nodes))
		ops := []string{f.start(reboot, ids...), f.start(reboot, "m2", "w0"), f.start(reboot, "m1")}
		boots := 0
		for round := range 900 {
			id, node := ops[random.IntN(len(ops))], ids[random.IntN(len(ids))]
			switch op, calm := f.Operations[id], round > 300; {
			case !calm && random.IntN(10) == 0:
				f.down[node] = true
			case !calm && random.IntN(20) == 0 && op.GetState() == running:
				op.State = paused
			case underWay(op) && (calm || random.IntN(5) == 0):
				op.State, f.down[node] = running, false
			default:
				f.down[node] = false
			}
			if !f.down[node] && f.PowerOrder(node).GetBootId() == f.Statuses[node].GetBootId() {
				f.run(node, f.Statuses[node].GetRelease(), nil)
				boots++
			}
			before, blocked := acting(f.Records), random.IntN(3) == 0
			f.advance(id, findings{obstacle: map[bool]string{true: "a budget"}[blocked]})
			if after := acting(f.Records); len(after) > len(before) {
				memberDown := f.down["m0"] || f.down["m1"] || f.down["m2"]
				if blocked || len(after) > 1 || after[0][0] == 'm' && memberDown {
					t.Fatalf("seed %d: %s go down, with %v down, in %v", seed, after, f.down, f.Operations)
				}
			}
		}
		for _, op := range f.Operations {
			if op.GetState() != done || len(op.GetTurns()) > 0 || op.GetNodesDone() != op.GetNodesTotal() || boots != len(ids)+3 {
				t.Fatalf("seed %d ends after %d boots with %v", seed, boots, op)
			}
		}
	}
}

func acting(r *store.Records) (names []string) {
	for _, turn := range r.Turns() {
		if store.IsActing(turn) {
			names = append(names, turn.GetName())
		}
	}
	return names
}

func TestADrainGoesOnOnlyIfForcedOrTheNodeIsDead(t *testing.T) {
	for name, c := range map[string]struct {
		mode pb.DrainMode
		dead bool
		age  time.Duration
		want string
	}{
		"held up":           {pb.DrainMode_DRAIN_MODE_EVICT, false, time.Minute, "RUNNING"},
		"held up for good":  {pb.DrainMode_DRAIN_MODE_EVICT, false, stepTimeout + 1, "HALTED"},
		"forced, at first":  {pb.DrainMode_DRAIN_MODE_FORCE, false, time.Second, "RUNNING"},
		"forced":            {pb.DrainMode_DRAIN_MODE_FORCE, false, forcedDrainTimeout, "DONE"},
		"its node has died": {pb.DrainMode_DRAIN_MODE_EVICT, true, time.Second, "DONE"},
	} {
		f := newFleet(1, 1)
		id := f.start(pb.OperationKind_OPERATION_KIND_DELETE, "w0")
		f.advance(id, findings{}).Drain, f.down["w0"] = c.mode, c.dead
		if op := f.advance(id, findings{age: c.age, obstacle: "a budget", dead: c.dead}); !strings.HasSuffix(op.GetState().String(), c.want) {
			t.Errorf("%s: want %s, got %v", name, c.want, op)
		}
	}
}

func TestANodeThatDiesInMidRoundIsDrainedAsADeadOne(t *testing.T) {
	f := newFleet(1, 1)
	id := f.start(pb.OperationKind_OPERATION_KIND_DELETE, "w0")
	f.advance(id, findings{})
	f.down["w0"] = true
	f.advance(id, findings{obstacle: "a pod is stopping"})
	if op := f.advance(id, findings{dead: true}); op.GetState() != done || len(op.GetWarnings()) > 0 {
		t.Errorf("got %v", op)
	}
}

func TestAMemberStaysWhileAnotherIsToldToReboot(t *testing.T) {
	f := newFleet(3, 0)
	id := f.start(pb.OperationKind_OPERATION_KIND_REBOOT, "m0")
	f.advance(id, findings{})
	f.advance(id, findings{})
	err := membership.CheckDeparture(f.Records, f.Nodes["m1"], f.observe().Alive)
	if status.Code(err) != codes.Aborted || !strings.Contains(err.Error(), "brought back m0") {
		t.Errorf("while m0 is stopping, and still answers: %v", err)
	}
}

func TestAMemberThatMissesAProbeStillCountsForTheQuorum(t *testing.T) {
	f := newFleet(3, 0)
	o := f.observe()
	o.Alive = map[string]bool{"m0": true}
	if why := disruption.Obstacle(f.Records, o, disruption.Request{NodeID: "m1", Margin: disruption.Quorum}); why == "" {
		t.Error("m1 may go down while m2 is")
	}
}

func TestAPowerOffThatCouldNotFinishIsRefused(t *testing.T) {
	f := newFleet(3, 0)
	op := f.Operations[f.start(pb.OperationKind_OPERATION_KIND_POWER_OFF, "m0", "m1")]
	op.AcceptQuorumLoss = true
	for _, down := range []bool{false, true} {
		f.down["m2"] = down
		if err := checkQuorumCanHold(f.Records, f.observe(), op); (err != nil) != down {
			t.Errorf("m2 is down: %v, and the answer is %v", down, err)
		}
	}
}
