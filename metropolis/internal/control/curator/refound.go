package curator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/pki"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// Refound rewrites the records in an etcd that no one else uses yet, for a new epoch in which the
// order's node is the only member. It returns what that node would have heard from a curator.
func Refound(ctx context.Context, etcd *clientv3.Client, order *storedv1.RebuildOrder, memberID uint64) (*storedv1.Rebuilt, error) {
	s := (&Curator{NodeID: order.GetNode().GetId(), Etcd: etcd}).newServer(ctx)
	if _, err := s.store.load(ctx); err != nil {
		return nil, err
	}
	f := &refounding{records: s.store.records, order: order, user: order.GetUser(), summary: &pb.RebuildResponse{}}
	oldAddresses := f.addresses()
	authorities, err := f.replacePeerAuthority(ctx, etcd)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(f.raiseEpoch(), f.seat(memberID), f.admit(authorities)); err != nil {
		return nil, err
	}
	if f.batch.err != nil {
		return nil, f.batch.err
	}
	f.batch.delete(leaderKey)
	f.batch.delete(updateKey) // Its bundle and its turns belong to the old members.
	f.batch.touch(editedKey)
	f.batch.touch(changedKey)
	if _, err := etcd.Txn(ctx).Then(f.batch.ops...).Commit(); err != nil {
		return nil, fmt.Errorf("write the new epoch's records: %w", err)
	}
	if _, err := s.store.load(ctx); err != nil {
		return nil, err
	}
	if err := s.storeEvent(ctx, f.event()); err != nil {
		return nil, err
	}

	key := order.GetNode().GetPublicKey()
	certificate, nodeErr := authorities.IssueNode(key)
	peer, peerErr := authorities.IssueEtcdPeer(key)
	return &storedv1.Rebuilt{
		Membership: &storedv1.Membership{
			MemberId: memberID, Certificate: peer, Authority: authorities.EtcdPeer.Certificate.Raw, Joined: true, Founder: true,
			Epoch: f.summary.GetEpoch(),
		},
		Watched:     s.store.nodes[s.nodeID].Get(),
		Users:       &storedv1.Users{Users: s.store.records.admitted()},
		Certificate: certificate,
		Summary:     f.summary,

		OldAddresses: oldAddresses,
	}, errors.Join(nodeErr, peerErr)
}

// refounding collects the writes that turn the old epoch's records into the new one's.
type refounding struct {
	*records
	order   *storedv1.RebuildOrder
	user    string // who asked, as the new epoch knows them
	batch   batch
	summary *pb.RebuildResponse
}

// addresses returns where the nodes were last seen, the members first.
func (r *records) addresses() []string {
	var members, others []string
	for id, report := range r.statuses {
		if r.nodes[id].GetSeat() != nil {
			members = append(members, report.GetExternalAddress())
		} else {
			others = append(others, report.GetExternalAddress())
		}
	}
	return append(members, others...)
}

// replacePeerAuthority keeps the old members' etcd from ever talking to the new ones'.
func (f *refounding) replacePeerAuthority(ctx context.Context, etcd clientv3.KV) (*pki.Cluster, error) {
	stored, err := loadStoredPKI(ctx, etcd)
	if err != nil {
		return nil, err
	}
	fresh, err := pki.NewCluster()
	if err != nil {
		return nil, err
	}
	stored.EtcdPeer = fresh.GetEtcdPeer()
	f.batch.put(pkiKey, stored)
	f.summary.Authority = stored.GetCluster().GetCertificate()
	return pki.OpenCluster(stored)
}

// raiseEpoch also fits the settings to the node's network, which may not be the old members'.
func (f *refounding) raiseEpoch() error {
	network, err := netip.ParsePrefix(f.order.GetNetwork())
	if err != nil {
		return err
	}
	cluster := proto.CloneOf(f.cluster)
	if cluster == nil {
		return errors.New("etcd holds no cluster")
	}
	if err := config.CheckNodeNetwork(cluster.GetSettings(), network.Masked()); err != nil {
		return fmt.Errorf("this node's network, %s, overlaps the cluster's pod or service range: use a node on another", network.Masked())
	}
	cluster.Epoch = max(cluster.GetEpoch()+1, f.order.GetLeastEpoch())
	if f.order.GetTakeOver() != "" {
		cluster.RestoredEpoch = 0
	} else if f.order.GetFromSnapshot() {
		cluster.RestoredEpoch = cluster.GetEpoch()
	}

	old := cluster.GetSettings().GetApi().GetAddress()
	address := old
	if floating, _ := netip.ParseAddr(old); f.order.GetFromSnapshot() && (f.order.GetApiAddress() != "" || !network.Contains(floating)) {
		address = f.order.GetApiAddress()
	}
	for _, settings := range append(slices.Collect(maps.Values(cluster.GetRollout().GetSettings())), cluster.GetSettings()) {
		if address != old {
			settings.Api = &pb.ClusterSettings_API{Address: address, Names: settings.GetApi().GetNames()}
		}
	}
	f.batch.put(clusterKey, cluster)
	f.summary.Epoch, f.summary.OldApiAddress, f.summary.ApiAddress = cluster.GetEpoch(), old, address
	return nil
}

// seat makes the order's node the only member. A node that is new to the records takes the place of
// any that has its name, so that the pods which were bound to the name start again at once.
func (f *refounding) seat(memberID uint64) error {
	given := f.order.GetNode()
	id, heirTo := given.GetId(), f.nodes[given.GetId()]
	roles := &pb.Roles{ConsensusMember: &pb.Roles_ConsensusMember{}, KubernetesWorker: given.GetRoles().GetKubernetesWorker()}
	for _, node := range f.nodes {
		roles.KubernetesController = cmp.Or(roles.KubernetesController, node.GetRoles().GetKubernetesController())
		switch {
		case node.GetId() == id:
		case f.nodes[id] == nil && node.GetName() == given.GetName():
			heirTo, f.summary.Replaced = node, f.describe(node)
			bury(&f.batch, node)
		default:
			f.unseat(node)
		}
	}
	slices.Sort(f.summary.Unseated)

	roles.KubernetesWorker = cmp.Or(roles.KubernetesWorker, heirTo.GetRoles().GetKubernetesWorker())
	self := &pb.Node{
		Id: id, Name: cmp.Or(heirTo.GetName(), given.GetName()), PublicKey: given.GetPublicKey(), State: pb.NodeState_NODE_STATE_UP,
		Roles: roles, Labels: heirTo.GetLabels(), PodCidr: heirTo.GetPodCidr(), Seat: &pb.Seat{MemberId: memberID},
	}
	if self.GetPodCidr() == "" {
		var err error
		if self.PodCidr, err = f.freePodRange(); err != nil {
			return err
		}
	}
	f.batch.delete(tombstoneKey + id)
	f.batch.put(nodeKey+id, self)
	f.batch.put(statusKey+id, withoutControl(given.GetStatus()))
	return nil
}

// unseat takes the control roles from a node. One that was waiting to leave etcd has now left.
func (f *refounding) unseat(node *pb.Node) {
	switch {
	case node.GetState() == pb.NodeState_NODE_STATE_LEAVING:
		bury(&f.batch, node)
	case node.GetSeat() != nil || node.GetRoles().GetConsensusMember() != nil:
		node = proto.CloneOf(node)
		node.Seat, node.Roles = nil, &pb.Roles{KubernetesWorker: node.GetRoles().GetKubernetesWorker()}
		f.batch.put(nodeKey+node.GetId(), node)
		f.batch.put(statusKey+node.GetId(), withoutControl(f.statuses[node.GetId()]))
		f.summary.Unseated = append(f.summary.Unseated, node.GetName())
	}
}

func withoutControl(report *pb.NodeStatus) *pb.NodeStatus {
	next := &pb.NodeStatus{}
	proto.Merge(next, report)
	next.Running = &pb.Roles{KubernetesWorker: report.GetRunning().GetKubernetesWorker()}
	return next
}

// admit makes an admin of whoever brought a snapshot. They get a name that no user has, so that an
// old key can be revoked without the new one.
func (f *refounding) admit(authorities *pki.Cluster) (err error) {
	if !f.order.GetFromSnapshot() {
		return nil
	}
	key, users := f.order.GetUserPublicKey(), f.admitted()
	delete(users, identity.KeyID(key))
	name := f.order.GetUser()
	for n := 2; users.Has(name) || f.invitations[name] != nil; n++ {
		name = fmt.Sprintf("%.56s-%d", f.order.GetUser(), n)
	}
	f.batch.put(userKey+identity.KeyID(key), &storedv1.User{Name: name, Role: pb.UserRole_USER_ROLE_ADMIN})
	f.user = name
	f.summary.Certificate, err = authorities.IssueUser(name, key)
	return err
}

func (f *refounding) event() *pb.Event {
	how := "recovered from this node's data"
	if f.order.GetFromSnapshot() {
		how = "restored from a backup"
	}
	return &pb.Event{
		Kind: pb.EventKind_EVENT_KIND_MEMBERSHIP, User: f.user, NodeId: f.order.GetNode().GetId(),
		Message: fmt.Sprintf("the cluster was %s, and is in epoch %d", how, f.summary.GetEpoch()),
	}
}
