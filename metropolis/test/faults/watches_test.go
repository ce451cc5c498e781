package faults

import (
	"context"
	"fmt"
	"maps"
	"sync"

	"metropolis.local/metropolis/test/internal/history"
	pb "metropolis.local/proto/metropolis/v1"
)

// view is what one curator's watches have added up to.
type view struct {
	labels history.Labels
	peers  map[string]string // addresses by node ID
}

// watch follows the subject's record and the peers at one curator, until either stream ends.
func (tr *traffic) watch(ctx context.Context, curator int, client pb.CuratorClient) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	v := &view{peers: map[string]string{}}
	tr.record(func() { tr.views[pool[curator]] = v })
	defer tr.record(func() { delete(tr.views, pool[curator]) })
	var streams sync.WaitGroup
	streams.Go(func() {
		defer cancel()
		tr.watchLabels(ctx, curator, client, v)
	})
	streams.Go(func() {
		defer cancel()
		tr.watchPeers(ctx, client, v)
	})
	streams.Wait()
}

func (tr *traffic) watchLabels(ctx context.Context, curator int, client pb.CuratorClient, v *view) {
	opening := &history.Call{Client: len(pool) + curator, Began: tr.now()}
	stream, err := client.WatchNode(ctx, &pb.WatchNodeRequest{})
	if err != nil {
		return
	}
	for number := 0; ; {
		response, err := stream.Recv()
		if err != nil {
			return
		}
		tr.record(func() {
			v.labels = labelsOf(response.GetNode())
			// The first response is promised to be as fresh as a read.
			if opening != nil {
				opening.Ended, opening.Answer = tr.now(), v.labels
				tr.streams++
				tr.calls, number, opening = append(tr.calls, *opening), tr.streams, nil
			}
			tr.sightings = append(tr.sightings, history.Sighting{Stream: number, Revision: response.GetPosition().GetRevision(), Labels: v.labels})
		})
	}
}

func (tr *traffic) watchPeers(ctx context.Context, client pb.CuratorClient, v *view) {
	stream, err := client.WatchPeers(ctx, &pb.WatchPeersRequest{})
	if err != nil {
		return
	}
	for {
		response, err := stream.Recv()
		if err != nil {
			return
		}
		tr.record(func() {
			for _, peer := range response.GetChanged() {
				v.peers[peer.GetNodeId()] = peer.GetAddress()
			}
			for _, id := range response.GetRemoved() {
				if _, known := v.peers[id]; !known {
					tr.run.t.Errorf("a watch removes the peer %s, which it never added", id)
				}
				delete(v.peers, id)
			}
		})
	}
}

// watchesAgree returns an error unless the watches at each member have added up to the records.
func (tr *traffic) watchesAgree(s survey) error {
	peers := map[string]string{}
	for _, node := range s.nodes {
		if len(node.GetStatus().GetWireguardPublicKey()) > 0 {
			peers[node.GetId()] = node.GetStatus().GetExternalAddress()
		}
	}
	tr.mu.Lock()
	defer tr.mu.Unlock()
	for _, name := range s.members() {
		switch v := tr.views[name]; {
		case v == nil:
			return fmt.Errorf("%s serves no watch", name)
		case v.labels != labelsOf(s.nodes["subject"]):
			return fmt.Errorf("the watch at %s shows %q, and the record %q", name, v.labels, labelsOf(s.nodes["subject"]))
		case !maps.Equal(v.peers, peers):
			return fmt.Errorf("the watch at %s has the peers %v, and the records %v", name, v.peers, peers)
		}
	}
	return nil
}
