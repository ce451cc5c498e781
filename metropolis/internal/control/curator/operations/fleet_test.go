package operations

import (
	"crypto/rand"
	"fmt"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/control/curator/disruption"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/system/bundle"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

func releaseOf(version, etcd string) *pb.Release {
	return &pb.Release{Version: version, Kubernetes: "v1.37.0", Etcd: etcd}
}

func manifestOf(release *pb.Release) *bundle.Manifest {
	return &bundle.Manifest{BundleManifest: &pb.BundleManifest{Release: release}, Signed: &pb.SignedManifest{Manifest: []byte(release.GetVersion())}}
}

// fleet is records without etcd, and nodes that do as they are told.
type fleet struct {
	*store.Records
	down map[string]bool
}

// newFleet has the members m0, m1, ... and the workers w0, w1, ...
func newFleet(members, workers int) *fleet {
	f := &fleet{Records: store.NewRecords(), down: map[string]bool{}}
	f.Cluster = &storedv1.Cluster{Settings: config.Default(), UpdateKey: manifestOf(nil).Signer()}
	f.Cluster.Settings.KubernetesMinor = "1.37"
	for i := range members + workers {
		node := &pb.Node{Name: fmt.Sprint("w", i-members), State: pb.NodeState_NODE_STATE_UP, Roles: roles("kw")}
		if i < members {
			node.Name, node.Roles, node.Seat = fmt.Sprint("m", i), roles("cm kc"), &pb.Seat{}
		}
		node.Id = node.GetName()
		f.Nodes[node.GetId()] = node
		f.run(node.GetId(), releaseOf("v1.0", "v3.7.0"), nil)
	}
	return f
}

func (f *fleet) run(id string, release *pb.Release, slot *pb.SlotStatus) {
	f.Statuses[id] = &pb.NodeStatus{
		Version: release.GetVersion(), Release: release, Slot: slot, Running: f.Nodes[id].GetRoles(), Settings: &pb.SettingsStatus{Running: true},
		KnowsOperations: true, BootId: rand.Text(),
	}
}

func (f *fleet) observe() disruption.Observation {
	alive := map[string]bool{}
	for id := range f.Nodes {
		alive[id] = !f.down[id]
	}
	return disruption.Observation{Alive: alive, Health: func(id string) pb.Health {
		return map[bool]pb.Health{true: pb.Health_HEALTH_HEALTHY, false: pb.Health_HEALTH_HEARTBEAT_TIMEOUT}[alive[id]]
	}}
}

// advance takes one operation a step further, as the leader would.
func (f *fleet) advance(id string, found findings) *pb.Operation {
	p := &pass{r: f.Records, b: &store.Batch{}, o: f.observe(), op: proto.CloneOf(find(f.Records, id))}
	p.advance(func(*pb.Turn) findings { return found })
	if id == store.UpdateID {
		f.Update = withProgress(f.Update, p.op)
	} else {
		f.Operations[id] = p.op
	}
	return p.op
}

// start stores an operation on nodes.
func (f *fleet) start(kind pb.OperationKind, names ...string) string {
	var nodes []*pb.Node
	for _, name := range names {
		nodes = append(nodes, f.Nodes[name])
	}
	op := newOperation(kind, "ann", pb.DrainMode_DRAIN_MODE_EVICT, nodes...)
	f.Operations[op.GetId()] = op
	return op.GetId()
}
