package controller

import (
	"context"
	"fmt"
	"maps"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// nodesByID holds the nodes that are up, by ID.
type nodesByID map[string]*pb.RosterEntry

// with returns a copy of m that has the changes in response.
func (m nodesByID) with(response *pb.WatchRosterResponse) nodesByID {
	next := make(nodesByID, len(m))
	maps.Copy(next, m)
	for _, id := range response.GetRemoved() {
		delete(next, id)
	}
	for _, entry := range response.GetChanged() {
		next[entry.GetNodeId()] = entry
	}
	return next
}

func (m nodesByID) hasControllerBeside(nodeID string) bool {
	for id, entry := range m {
		if id != nodeID && entry.GetRoles().GetKubernetesController() != nil {
			return true
		}
	}
	return false
}

func (m nodesByID) needLeases() bool {
	for _, entry := range m {
		if entry.GetNeedsLeases() {
			return true
		}
	}
	return false
}

// A roster is the curator's word on who may act in Kubernetes.
type roster struct {
	curator pb.CuratorClient
	// latest outlasts a broken watch, so that Kubernetes works on without a curator.
	latest event.Value[nodesByID]
}

// follow keeps latest up to date. It is healthy once that is set.
func (r *roster) follow(ctx context.Context) error {
	stream, err := r.curator.WatchRoster(ctx, &pb.WatchRosterRequest{})
	if err != nil {
		return fmt.Errorf("watching the roster: %w", err)
	}
	var current nodesByID // each stream begins with the whole list
	for {
		response, err := stream.Recv()
		if err != nil {
			return fmt.Errorf("watching the roster: %w", err)
		}
		current = current.with(response)
		r.latest.Set(current)
		supervisor.Healthy(ctx)
	}
}

// fetch returns a list that is no older than the call, as latest may be.
func (r *roster) fetch(ctx context.Context) (nodesByID, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	stream, err := r.curator.WatchRoster(ctx, &pb.WatchRosterRequest{})
	if err != nil {
		return nil, fmt.Errorf("reading the roster: %w", err)
	}
	response, err := stream.Recv()
	if err != nil {
		return nil, fmt.Errorf("reading the roster: %w", err)
	}
	return nodesByID{}.with(response), nil
}
