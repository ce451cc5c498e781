package operations

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// RollOut returns the leader's work of giving new settings to one node at a time. It keeps no
// state, so a new leader resumes wherever the last one died.
func (e *Engine) RollOut(term store.Term) supervisor.Service {
	return func(ctx context.Context) error {
		supervisor.Healthy(ctx)
		return e.store.AtEachChange(ctx, func() (time.Duration, error) {
			if store.Read(e.store, func(r *store.Records) bool { return r.Cluster.GetRollout() == nil }) {
				supervisor.Note(ctx, "")
				return 0, nil
			}
			return rpc.HeartbeatInterval, e.stepRollout(ctx, term) // A node that falls silent changes no record.
		})
	}
}

func (e *Engine) stepRollout(ctx context.Context, term store.Term) error {
	return e.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		progress, next := advanceRollout(r, e.liveness.Health)
		if next != nil {
			b.PutCluster(next)
		}
		supervisor.Note(ctx, fmt.Sprintf("at %s %s", progress.GetNode(), progress.GetFailure()))
		return nil
	}, term)
}

// DescribeRollout returns how far the rollout is, or nil if there is none.
func (e *Engine) DescribeRollout(r *store.Records) *pb.Rollout {
	progress, _ := advanceRollout(r, e.liveness.Health)
	return progress
}

// advanceRollout returns how far the rollout is, if there is one, and the cluster's next record, if
// it can go on.
//
// It goes on only while every node that it has reached is alive and runs the new settings. A node
// that is dead before its turn is passed over, and gets them when the rollout is done.
func advanceRollout(r *store.Records, health func(id string) pb.Health) (*pb.Rollout, *storedv1.Cluster) {
	rollout := r.Cluster.GetRollout()
	if rollout == nil {
		return nil, nil
	}
	progress := &pb.Rollout{}
	var unwell, waiting []*pb.Node
	for _, node := range inRolloutOrder(r) {
		id := node.GetId()
		switch reached := rollout.GetReached()[id] == rollout.GetGeneration(); {
		case reached && runsServed(r, id) && health(id) == pb.Health_HEALTH_HEALTHY:
			progress.NodesDone++
		case reached:
			unwell = append(unwell, node)
		case health(id) != pb.Health_HEALTH_HEARTBEAT_TIMEOUT:
			waiting = append(waiting, node)
		}
	}
	progress.NodesTotal = progress.GetNodesDone() + uint32(len(unwell)+len(waiting))

	next := proto.CloneOf(r.Cluster)
	switch {
	case len(unwell) > 0:
		id := unwell[0].GetId()
		progress.Node = unwell[0].GetName()
		if report := r.Statuses[id].GetSettings(); health(id) == pb.Health_HEALTH_HEARTBEAT_TIMEOUT {
			progress.Failure = "its heartbeats have stopped"
		} else if report.GetGeneration() == rollout.GetGeneration() {
			progress.Failure = report.GetFailure()
		}
		return progress, nil
	case len(waiting) > 0:
		id := waiting[0].GetId()
		if progress.Node = waiting[0].GetName(); health(id) != pb.Health_HEALTH_HEALTHY || rebootsForUpdate(r) {
			return progress, nil
		}
		proto.Merge(next.Rollout, &storedv1.Rollout{Reached: map[string]uint64{id: rollout.GetGeneration()}})
	case progress.GetNodesDone() == 0:
		return progress, nil // No node is alive to try them.
	default:
		next.SettingsGeneration, next.Settings = r.DesiredSettings()
		next.Rollout = nil
	}
	return progress, next
}

// rebootsForUpdate reports whether an update has a node down. New settings must not take a second.
func rebootsForUpdate(r *store.Records) bool {
	return slices.ContainsFunc(r.Update.GetTurns(), func(turn *pb.Turn) bool { return turn.GetStep() == pb.TurnStep_TURN_STEP_BOOT })
}

// runsServed reports whether a node has said that it runs the settings that it is served.
func runsServed(r *store.Records, id string) bool {
	generation, _ := r.ServedSettings(id)
	report := r.Statuses[id].GetSettings()
	return report.GetRunning() && report.GetGeneration() == generation
}

// inRolloutOrder puts first the nodes that are already broken, since the new settings may be their
// cure, and then the members, since workers cannot come up without them.
func inRolloutOrder(r *store.Records) []*pb.Node {
	rank := func(node *pb.Node) (n int) {
		if runsServed(r, node.GetId()) {
			n += 2
		}
		if node.GetSeat() == nil {
			n++
		}
		return n
	}
	var nodes []*pb.Node
	for _, node := range r.Nodes {
		if node.GetState() == pb.NodeState_NODE_STATE_UP {
			nodes = append(nodes, node)
		}
	}
	slices.SortFunc(nodes, func(a, b *pb.Node) int { return cmp.Or(rank(a)-rank(b), cmp.Compare(a.GetName(), b.GetName())) })
	return nodes
}
