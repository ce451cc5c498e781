package curator

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/pkg/event"
	pb "metropolis.local/proto/metropolis/v1"
)

// views are the parts of the records that nodes watch. Each changes only when its own content
// does, so one node's status wakes that node and not the whole cluster.
type views struct {
	nodes    map[string]*nodeView
	backends event.Value[*pb.Backends]
	peers    *feed[*pb.Peer]
	roster   *feed[*pb.RosterEntry]
	users    *feed[*pb.User]
	// admitted has the same users, for this curator's own calls.
	admitted event.Value[access.Users]
}

type nodeView struct {
	event.Value[*pb.WatchNodeResponse]
	// exists ends when the node's record is deleted.
	exists context.Context
	end    context.CancelFunc
}

func newViews() views {
	return views{nodes: map[string]*nodeView{}, peers: newFeed[*pb.Peer](), roster: newFeed[*pb.RosterEntry](), users: newFeed[*pb.User]()}
}

// publish brings the views up to r, in which only the touched nodes have changed.
func (v *views) publish(r *records, touched []string) {
	peers, roster := map[string]*pb.Peer{}, map[string]*pb.RosterEntry{}
	membersTouched := false
	for _, id := range touched {
		node := r.nodes[id]
		peers[id], roster[id] = peerOf(node, r.statuses[id]), rosterEntryOf(node, r.statuses[id])
		membersTouched = membersTouched || node.GetSeat() != nil || backendOf(v.backends.Get(), id) != nil
	}
	// A member hears of the others before it hears of its own seat.
	if membersTouched {
		members := membersOf(r)
		if !slices.EqualFunc(members, v.backends.Get().GetMembers(), func(a, b *pb.Backend) bool { return proto.Equal(a, b) }) {
			v.backends.Set(&pb.Backends{Position: r.position(), Members: members})
		}
	}
	v.peers.publish(r.position(), peers)
	v.roster.publish(r.position(), roster)
	for _, id := range touched {
		v.publishNode(r, id)
	}
}

func (v *views) publishNode(r *records, id string) {
	view, node := v.nodes[id], r.nodes[id]
	if node == nil {
		if view != nil {
			view.end()
			delete(v.nodes, id)
		}
		return
	}
	if view == nil {
		view = &nodeView{}
		view.exists, view.end = context.WithCancel(context.Background())
		v.nodes[id] = view
	}
	generation, settings := r.served(id)
	if node.GetRoles().GetKubernetesWorker() == nil {
		settings = config.HidePasswords(settings)
	}
	view.Set(&pb.WatchNodeResponse{Position: r.position(), Node: r.describe(node), Settings: settings, SettingsGeneration: generation, Update: r.order(id)})
}

// publishUsers brings the views of the users up to r.
func (v *views) publishUsers(r *records) {
	changes := r.admitted()
	for id := range v.admitted.Get() {
		if changes[id] == nil {
			changes[id] = nil
		}
	}
	v.users.publish(r.position(), changes)
	v.admitted.Set(r.admitted())
}

// outdated returns the nodes whose views hold other settings, or another order, than r gives them.
func (v *views) outdated(r *records) (ids []string) {
	for id, view := range v.nodes {
		if generation, _ := r.served(id); generation != view.Get().GetSettingsGeneration() || !proto.Equal(r.order(id), view.Get().GetUpdate()) {
			ids = append(ids, id)
		}
	}
	return ids
}

func membersOf(r *records) []*pb.Backend {
	var seated []*pb.Node
	for _, node := range r.nodes {
		if node.GetSeat() != nil {
			seated = append(seated, node)
		}
	}
	slices.SortFunc(seated, func(a, b *pb.Node) int { return cmp.Compare(a.GetId(), b.GetId()) })

	// A role given back just as its removal commits can leave only voters that are on their way out.
	// They must then stay in use, or no one would lead the next change.
	anyStaying := slices.ContainsFunc(seated, func(node *pb.Node) bool { return isVoter(node) && wantsSeat(node) })
	members := make([]*pb.Backend, len(seated))
	for i, node := range seated {
		report := r.statuses[node.GetId()]
		members[i] = &pb.Backend{
			NodeId:    node.GetId(),
			Name:      node.GetName(),
			Address:   report.GetExternalAddress(),
			Curator:   isVoter(node) && (wantsSeat(node) || !anyStaying),
			Apiserver: node.GetRoles().GetKubernetesController() != nil && report.GetRunning().GetKubernetesController() != nil,
		}
	}
	return members
}

// backendOf returns the member that is node id, or nil.
func backendOf(backends *pb.Backends, id string) *pb.Backend {
	for _, member := range backends.GetMembers() {
		if member.GetNodeId() == id {
			return member
		}
	}
	return nil
}

func peerOf(node *pb.Node, report *pb.NodeStatus) *pb.Peer {
	if !isEnrolled(node) || len(report.GetWireguardPublicKey()) == 0 {
		return nil
	}
	return &pb.Peer{
		NodeId:             node.GetId(),
		Address:            report.GetExternalAddress(),
		PodCidr:            node.GetPodCidr(),
		WireguardPublicKey: report.GetWireguardPublicKey(),
		Name:               node.GetName(),
		Announcing:         announcingOf(node, report),
	}
}

// announcingOf counts a worker until its role has stopped, since it hands its addresses over only then.
func announcingOf(node *pb.Node, report *pb.NodeStatus) pb.Announcing {
	switch {
	case node.GetRoles().GetKubernetesWorker() == nil && report.GetRunning().GetKubernetesWorker() == nil:
		return pb.Announcing_ANNOUNCING_NOTHING
	case report.GetProbesHolders():
		return pb.Announcing_ANNOUNCING_BY_PROBES
	}
	return pb.Announcing_ANNOUNCING_UNSPECIFIED
}

func rosterEntryOf(node *pb.Node, report *pb.NodeStatus) *pb.RosterEntry {
	if !isEnrolled(node) {
		return nil
	}
	roles := &pb.Roles{}
	proto.Merge(roles, node.GetRoles())
	if node.GetSeat() != nil {
		roles.ConsensusMember = &pb.Roles_ConsensusMember{}
	}
	return &pb.RosterEntry{
		NodeId: node.GetId(), Name: node.GetName(), Roles: roles, Labels: node.GetLabels(), PodCidr: node.GetPodCidr(),
		Address:     report.GetExternalAddress(),
		NeedsLeases: report.GetVersion() != "" && announcingOf(node, report) == pb.Announcing_ANNOUNCING_UNSPECIFIED,
	}
}
