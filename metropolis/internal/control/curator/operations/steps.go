package operations

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	"metropolis.local/metropolis/internal/control/curator/disruption"
	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// stepTimeout is how long a turn may stay at one step, by the leader's clock. It leaves a server
	// time for two boots and a trial.
	stepTimeout = 30 * time.Minute
	// forcedDrainTimeout is how long pods get to stop in a forced drain.
	forcedDrainTimeout = 10 * time.Second
	// After uncordonTimeout, a cordon is left to the controllers, which lift those that no turn needs.
	uncordonTimeout = time.Minute

	maxWarnings = 20
)

const (
	running = pb.OperationState_OPERATION_STATE_RUNNING
	paused  = pb.OperationState_OPERATION_STATE_PAUSED
	halted  = pb.OperationState_OPERATION_STATE_HALTED
	aborted = pb.OperationState_OPERATION_STATE_ABORTED
	done    = pb.OperationState_OPERATION_STATE_DONE

	over         = pb.TurnStep_TURN_STEP_UNSPECIFIED
	prepareStep  = pb.TurnStep_TURN_STEP_WRITE
	drainStep    = pb.TurnStep_TURN_STEP_DRAIN
	uncordonStep = pb.TurnStep_TURN_STEP_UNCORDON
)

// A procedure is what sets one kind of operation apart. To add a kind, write one and list it in procedureOf.
// The shared steps take it that a node at TURN_STEP_ACT comes back with a new boot ID.
type procedure interface {
	// nextBatch returns the nodes whose turns come next. With none and no hindrance, the operation is done.
	nextBatch() ([]*pb.Node, hindrance)
	// margin is what must be left of the control plane while a node is out of service.
	margin() disruption.Margin
	// prepared says what the node has yet to do before it is drained.
	prepared(turn *pb.Turn) hindrance
	// act returns the step whose storing puts an order in the node's watch. Or it makes its change in
	// the pass's batch, and returns over.
	act(turn *pb.Turn) (pb.TurnStep, hindrance)
	// verify says what is missing since the node was told.
	verify(turn *pb.Turn) hindrance
}

func procedureOf(p *pass) procedure {
	switch p.op.GetKind() {
	case pb.OperationKind_OPERATION_KIND_UPDATE:
		return update{p}
	case pb.OperationKind_OPERATION_KIND_REBOOT, pb.OperationKind_OPERATION_KIND_POWER_OFF, pb.OperationKind_OPERATION_KIND_ROLLBACK:
		return power{p}
	case pb.OperationKind_OPERATION_KIND_REMOVE_WORKER, pb.OperationKind_OPERATION_KIND_DELETE:
		return removal{p}
	}
	return nil
}

// A hindrance keeps a step from being done: for now, or for good. The zero value is none.
type hindrance struct{ waiting, failure string }

func waitFor(why string) hindrance { return hindrance{waiting: why} }

func failWith(why string) hindrance { return hindrance{failure: why} }

// findings is what the leader has seen of a turn at one step.
type findings struct {
	age time.Duration
	// obstacle is what keeps the step's work in Kubernetes from being done, or is empty if it is.
	obstacle string
	warnings []string
	// dead is set if the work took the node for dead. An obstacle from before that may be none any more.
	dead bool
}

// A pass decides one operation's next record. It is pure, but for the random name of a new turn.
type pass struct {
	r *store.Records
	b *store.Batch
	o disruption.Observation
	// op begins as a copy of the present record.
	op *pb.Operation
}

// advance is all the rules of a turn:
//
//	prepare ─► drain ─► act, verify ─► uncordon
//	   └─────────┴────────────────────────┘ on a failure, a pause or an abort
func (p *pass) advance(found func(*pb.Turn) findings) {
	kind := procedureOf(p)
	if kind == nil {
		return // A later release has stored it.
	}
	var turns []*pb.Turn
	p.op.Waiting = ""
	for _, turn := range p.op.GetTurns() {
		if turn.Step = p.nextStep(kind, turn, found(turn)); turn.GetStep() != over {
			turns = append(turns, turn)
		}
	}
	if p.op.Turns = turns; p.op.GetState() == running && len(turns) == 0 {
		p.startBatch(kind)
	}
}

func (p *pass) startBatch(kind procedure) {
	nodes, h := kind.nextBatch()
	for _, node := range nodes {
		h.waiting = cmp.Or(h.waiting, disruption.Obstacle(p.r, p.o, p.request(kind, node, true)))
	}
	switch {
	case h.failure != "":
		p.halt(h.failure)
	case h.waiting != "":
		p.op.Waiting = h.waiting
	case len(nodes) == 0:
		p.op.State = done
	default:
		for _, node := range nodes {
			turn := &pb.Turn{NodeId: node.GetId(), Name: node.GetName(), Attempt: rand.Text(), Step: drainStep}
			if kind.prepared(turn) != (hindrance{}) {
				turn.Step = prepareStep
			}
			p.op.Turns = append(p.op.Turns, turn)
		}
	}
}

// request lets pass the queue what takes nothing more out of service, and what an operator has forced.
func (p *pass) request(kind procedure, node *pb.Node, starting bool) disruption.Request {
	forced := p.op.GetDrain() == pb.DrainMode_DRAIN_MODE_FORCE || p.op.GetDrain() == pb.DrainMode_DRAIN_MODE_NONE
	return disruption.Request{
		OperationID: p.op.GetId(), NodeID: node.GetId(), Margin: kind.margin(), Starting: starting,
		Urgent: p.o.Dead(node.GetId()) || forced && node.GetSeat() == nil,
	}
}

// nextStep notes in the operation a failure, or what the turn waits for.
func (p *pass) nextStep(kind procedure, turn *pb.Turn, found findings) pb.TurnStep {
	p.warn(found.warnings...)
	node, step := p.r.Nodes[turn.GetNodeId()], turn.GetStep()
	var next pb.TurnStep
	var h hindrance
	switch {
	case node == nil, step == uncordonStep && (found.obstacle == "" || found.age > uncordonTimeout):
		return over
	case step == uncordonStep:
		h = waitFor(found.obstacle)
	case store.IsActing(turn):
		next, h = p.afterActing(kind, turn, found)
	case p.op.GetState() != running:
		return uncordonStep
	default:
		next, h = p.beforeActing(kind, node, turn, found)
	}
	if h.waiting != "" && found.age > stepTimeout {
		h = failWith(fmt.Sprintf("gave up after %s: %s", stepTimeout, h.waiting))
	}
	switch {
	case h.failure != "":
		p.halt(turn.GetName() + ": " + h.failure)
		return uncordonStep
	case h.waiting != "":
		p.op.Waiting = cmp.Or(p.op.GetWaiting(), turn.GetName()+": "+h.waiting)
		return step
	}
	return next
}

func (p *pass) beforeActing(kind procedure, node *pb.Node, turn *pb.Turn, found findings) (pb.TurnStep, hindrance) {
	if h := kind.prepared(turn); h != (hindrance{}) || turn.GetStep() == prepareStep {
		return drainStep, h
	}
	forced := p.op.GetDrain() == pb.DrainMode_DRAIN_MODE_FORCE && found.age >= forcedDrainTimeout
	if found.obstacle != "" && !forced && (!found.dead || !p.o.Dead(node.GetId())) {
		return drainStep, waitFor(found.obstacle)
	}
	if node.GetSeat() != nil && len(p.op.GetTurns()) > 1 {
		return uncordonStep, hindrance{} // It has become a member since its batch began, and gets a turn of its own.
	}
	if why := disruption.Obstacle(p.r, p.o, p.request(kind, node, false)); why != "" {
		return drainStep, waitFor(why)
	}
	next, h := kind.act(turn)
	if h == (hindrance{}) && found.obstacle != "" {
		p.warn(fmt.Sprintf("going ahead, though %s is not drained: %s", turn.GetName(), found.obstacle))
	}
	if h == (hindrance{}) && next == over {
		p.finish(turn)
	}
	return next, h
}

// afterActing holds on to a node that is on its way down even after an abort, since it counts against the quorum.
func (p *pass) afterActing(kind procedure, turn *pb.Turn, found findings) (pb.TurnStep, hindrance) {
	h := kind.verify(turn)
	if h == (hindrance{}) {
		h.waiting = found.obstacle
	}
	wentDown := p.o.Dead(turn.GetNodeId()) || p.r.Statuses[turn.GetNodeId()].GetBootId() != turn.GetBootId()
	switch {
	case h.waiting != "" && p.op.GetState() == aborted && turn.GetStep() == pb.TurnStep_TURN_STEP_ACT && wentDown:
		return uncordonStep, hindrance{}
	case h != hindrance{}:
		return turn.GetStep(), h
	}
	p.finish(turn)
	if p.op.GetKind() == pb.OperationKind_OPERATION_KIND_POWER_OFF {
		return over, h // The controllers lift the cordon when the node returns.
	}
	return uncordonStep, h
}

func (p *pass) finish(turn *pb.Turn) {
	p.op.Pending = slices.DeleteFunc(p.op.Pending, func(id string) bool { return id == turn.GetNodeId() })
	p.op.NodesDone++
}

// pendingBatch is nextBatch for an operation that lists its nodes. A member goes alone.
func (p *pass) pendingBatch() (batch []*pb.Node) {
	for _, id := range p.op.GetPending() {
		node := p.r.Nodes[id]
		switch {
		case node.GetState() != pb.NodeState_NODE_STATE_UP: // It has been deleted meanwhile.
		case node.GetSeat() != nil && len(batch) == 0:
			return []*pb.Node{node}
		case node.GetSeat() == nil && len(batch) < int(max(1, p.op.GetBatchSize())):
			batch = append(batch, node)
		}
	}
	return batch
}

// halt keeps the first cause. An operation that was aborted stays so.
func (p *pass) halt(why string) {
	p.op.Failure = cmp.Or(p.op.GetFailure(), why)
	if underWay(p.op) {
		p.op.State = halted
	}
}

func (p *pass) warn(warnings ...string) {
	for _, warning := range warnings {
		if len(p.op.GetWarnings()) < maxWarnings && !slices.Contains(p.op.GetWarnings(), warning) {
			p.op.Warnings = append(p.op.Warnings, warning)
		}
	}
}

func underWay(op *pb.Operation) bool {
	return op != nil && op.GetState() != done && op.GetState() != aborted
}

// isActive reports whether the leader has work to do for an operation.
func isActive(op *pb.Operation) bool { return op.GetState() == running || len(op.GetTurns()) > 0 }
