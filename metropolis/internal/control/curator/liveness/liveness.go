// Package liveness knows which nodes are alive, from their heartbeats and by calling them.
//
// It stores no record, so it works while etcd refuses writes, and it never removes a node. The
// leader runs its three reactions to a silent node: Recall, RecordChanges and ProbeSuspects.
package liveness

import (
	"context"
	"time"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/supervisor"
)

// A Tracker is one curator's knowledge of which nodes are alive.
type Tracker struct {
	*heartbeats
	nodeID      string
	store       *store.Store
	credentials *identity.Credentials
}

// NewTracker returns a tracker that has heard no node yet. It calls other nodes with the curator's credentials.
func NewTracker(nodeID string, s *store.Store, credentials *identity.Credentials) *Tracker {
	return &Tracker{heartbeats: newHeartbeats(), nodeID: nodeID, store: s, credentials: credentials}
}

// Gather is the service that asks the other curators what they have heard.
func (t *Tracker) Gather(ctx context.Context) error {
	supervisor.Healthy(ctx)
	var before map[string]bool
	for tick := time.Tick(rpc.HeartbeatInterval); ; {
		alive := t.ProbeMembers(ctx)
		for id := range before {
			if !alive[id] {
				t.doubt()
			}
		}
		before = alive
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
