package podnet

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/zap"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
	"google.golang.org/grpc"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// watcher turns the curator's stream into the set of peers to have. It outlives
// each stream, and the set stays as it is between two of them.
type watcher struct {
	mesh   *Mesh
	ownKey wgtypes.Key
	epoch  uint64
	peers  event.Value[map[wgtypes.Key]peer]
}

func (w *watcher) run(ctx context.Context) error {
	supervisor.Note(ctx, "waiting for a curator")
	stream, err := w.mesh.Curator.WatchPeers(ctx, &pb.WatchPeersRequest{}, grpc.WaitForReady(true))
	if err != nil {
		return fmt.Errorf("watching peers: %w", err)
	}
	// A stream starts with every peer, so one that left while there was no
	// stream is forgotten here.
	nodes := map[string]peer{}
	for {
		update, err := stream.Recv()
		if err != nil {
			return fmt.Errorf("watching peers: %w", err)
		}
		if err := w.apply(supervisor.Log(ctx), nodes, update); err != nil {
			return err
		}
		supervisor.Note(ctx, "")
		supervisor.Healthy(ctx)
	}
}

// apply brings nodes, which is keyed by node ID, up to date and publishes it.
// A bad record costs only its own node its place.
func (w *watcher) apply(log *zap.Logger, nodes map[string]peer, update *pb.WatchPeersResponse) error {
	epoch := update.GetPosition().GetEpoch()
	if epoch < w.epoch {
		return fmt.Errorf("the curator is at epoch %d, and the cluster has reached %d", epoch, w.epoch)
	}
	w.epoch = epoch

	for _, id := range update.GetRemoved() {
		delete(nodes, id)
	}
	for _, record := range update.GetChanged() {
		id := record.GetNodeId()
		delete(nodes, id)
		if id == w.mesh.NodeID {
			continue
		}
		p, err := w.mesh.parsePeer(record)
		if err != nil {
			log.Warn("leaving a node out of the mesh", zap.String("node", id), zap.Error(err))
			continue
		}
		nodes[id] = p
	}

	peers := make(map[wgtypes.Key]peer, len(nodes))
	for _, id := range slices.Sorted(maps.Keys(nodes)) {
		p := nodes[id]
		if _, taken := peers[p.key]; taken || p.key == w.ownKey {
			log.Warn("leaving a node out of the mesh, since another has its key", zap.String("node", id))
			continue
		}
		peers[p.key] = p
	}
	w.peers.Set(peers)
	return nil
}
