package liveness

import (
	"context"
	"time"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// healthEventsInRound keeps etcd free for the nodes when thousands fall silent at once. The others
// wait their turn, and one that is back by then has no event.
const healthEventsInRound = 50

// RecordChanges is the leader's service that records when a node's heartbeats stop, and when they return.
func (t *Tracker) RecordChanges(ctx context.Context) error {
	// The last leader may have been the very node that fell silent.
	past, err := t.store.EventsOf(ctx, pb.EventKind_EVENT_KIND_HEALTH)
	if err != nil {
		return err
	}
	silent := map[string]bool{}
	for _, event := range past {
		silent[event.GetNodeId()] = event.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT
	}
	supervisor.Healthy(ctx)
	for tick := time.Tick(rpc.HeartbeatInterval); ; {
		for _, event := range t.healthChanges(store.Read(t.store, store.EnrolledIDs), silent) {
			storing, cancel := context.WithTimeout(ctx, store.EventTimeout)
			err := t.store.StoreEvent(storing, event)
			cancel()
			if err != nil {
				break // What is still news at the next tick is tried again.
			}
			silent[event.GetNodeId()] = event.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// healthChanges returns a round's events, for nodes whose health is known and is not what silent says.
func (t *Tracker) healthChanges(ids []string, silent map[string]bool) (events []*pb.Event) {
	for _, id := range ids {
		health, _ := t.HealthAndAge(id)
		event := &pb.Event{Kind: pb.EventKind_EVENT_KIND_HEALTH, NodeId: id, Health: health}
		switch {
		case health == pb.Health_HEALTH_HEARTBEAT_TIMEOUT && !silent[id]:
			event.Message = "its heartbeats have stopped"
		case health == pb.Health_HEALTH_HEALTHY && silent[id]:
			event.Message = "its heartbeats are back"
		default:
			continue
		}
		if events = append(events, event); len(events) == healthEventsInRound {
			break
		}
	}
	return events
}
