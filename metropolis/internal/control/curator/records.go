package curator

import (
	"fmt"
	"path"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/identity"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// records is everything under recordsPrefix at one revision. The maps change in place, but a
// message in them never does: to edit one, clone it.
type records struct {
	changed, edited int64

	cluster    *storedv1.Cluster
	update     *pb.Update // the latest, or nil
	nodes      map[string]*pb.Node
	statuses   map[string]*pb.NodeStatus
	tombstones map[string]*storedv1.Tombstone
	tickets    map[string]*storedv1.Ticket
	users      map[string]*storedv1.User
	// These are by name.
	invitations map[string]*storedv1.Invitation
	revoked     map[string]*storedv1.Tombstone
	// These are by generation.
	pastSettings map[string]*pb.PastSettings
}

func newRecords() *records {
	return &records{
		nodes:      map[string]*pb.Node{},
		statuses:   map[string]*pb.NodeStatus{},
		tombstones: map[string]*storedv1.Tombstone{},
		tickets:    map[string]*storedv1.Ticket{},
		users:      map[string]*storedv1.User{},

		invitations: map[string]*storedv1.Invitation{},
		revoked:     map[string]*storedv1.Tombstone{},

		pastSettings: map[string]*pb.PastSettings{},
	}
}

// apply takes in one key. It passes over a key that it does not know, which a later release wrote.
func (r *records) apply(kv *mvccpb.KeyValue, deleted bool) error {
	key := string(kv.Key)
	kind, id := path.Split(key)
	var err error
	switch {
	case key == changedKey:
		r.changed = kv.ModRevision
	case key == editedKey:
		r.edited = kv.ModRevision
	case key == clusterKey:
		r.cluster = &storedv1.Cluster{}
		if err = proto.Unmarshal(kv.Value, r.cluster); err == nil && r.cluster.GetFormat() > format {
			err = fmt.Errorf("a newer release wrote it in format %d, and this one reads up to %d", r.cluster.GetFormat(), format)
		}
	case key == updateKey && deleted:
		r.update = nil
	case key == updateKey:
		r.update = &pb.Update{}
		err = proto.Unmarshal(kv.Value, r.update)
	case kind == nodeKey:
		err = decode(r.nodes, id, &pb.Node{}, kv.Value, deleted)
	case kind == statusKey:
		err = decode(r.statuses, id, &pb.NodeStatus{}, kv.Value, deleted)
	case kind == tombstoneKey:
		err = decode(r.tombstones, id, &storedv1.Tombstone{}, kv.Value, deleted)
	case kind == ticketKey:
		err = decode(r.tickets, id, &storedv1.Ticket{}, kv.Value, deleted)
	case kind == invitationKey:
		err = decode(r.invitations, id, &storedv1.Invitation{}, kv.Value, deleted)
	case kind == revokedKey:
		err = decode(r.revoked, id, &storedv1.Tombstone{}, kv.Value, deleted)
	case kind == pastSettingsKey:
		err = decode(r.pastSettings, id, &pb.PastSettings{}, kv.Value, deleted)
	case kind == userKey:
		err = decode(r.users, id, &storedv1.User{}, kv.Value, deleted)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", key, err)
	}
	return nil
}

func decode[M proto.Message](into map[string]M, id string, m M, data []byte, deleted bool) error {
	if deleted {
		delete(into, id)
		return nil
	}
	into[id] = m
	return proto.Unmarshal(data, m)
}

func (r *records) position() *pb.Position {
	return &pb.Position{Epoch: r.cluster.GetEpoch(), Revision: r.changed, RestoredEpoch: r.cluster.GetRestoredEpoch()}
}

// describe returns a copy of node with its status.
func (r *records) describe(node *pb.Node) *pb.Node {
	node = proto.CloneOf(node)
	node.Status = r.statuses[node.GetId()]
	return node
}

// selected returns a copy of the node that a request names, for the caller to edit.
func (r *records) selected(selector *pb.NodeSelector) (*pb.Node, error) {
	id, err := selectedID(selector)
	if err != nil {
		return nil, err
	}
	node, ok := r.nodes[id]
	if !ok {
		return nil, status.Errorf(codes.NotFound, "the cluster has no node %s", id)
	}
	return proto.CloneOf(node), nil
}

func selectedID(selector *pb.NodeSelector) (string, error) {
	switch by := selector.GetBy().(type) {
	case *pb.NodeSelector_Id:
		if !identity.IsNodeID(by.Id) {
			return "", status.Errorf(codes.InvalidArgument, "%.80q is not a node ID", by.Id)
		}
		return by.Id, nil
	case *pb.NodeSelector_PublicKey:
		if _, err := identity.ParsePublicKey(by.PublicKey); err != nil {
			return "", status.Error(codes.InvalidArgument, err.Error())
		}
		return identity.NodeID(by.PublicKey), nil
	default:
		return "", status.Error(codes.InvalidArgument, "name a node by its ID or its public key")
	}
}

// isEnrolled reports whether node has been given its certificate.
func isEnrolled(node *pb.Node) bool {
	return node.GetState() == pb.NodeState_NODE_STATE_UP || node.GetState() == pb.NodeState_NODE_STATE_LEAVING
}

func isVoter(node *pb.Node) bool { return node.GetSeat() != nil && !node.GetSeat().GetLearner() }

// wantsSeat reports whether node should be a member of etcd.
func wantsSeat(node *pb.Node) bool {
	return node.GetState() == pb.NodeState_NODE_STATE_UP && node.GetRoles().GetConsensusMember() != nil
}
