// Package roleserver runs what a node's roles call for, and reports what really runs.
//
// Each role is one supervisor.While over the node's assignment. Its key holds exactly what the role
// was started with, so a change to anything else, such as another role, does not disturb it.
package roleserver

import (
	"cmp"
	"context"
	"net/netip"
	"time"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/consensus"
	"metropolis.local/metropolis/internal/identity"
	"metropolis.local/metropolis/internal/kubernetes/controller"
	"metropolis.local/metropolis/internal/kubernetes/worker"
	"metropolis.local/metropolis/internal/uplink"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// Roleserver is the service.
type Roleserver struct {
	Credentials *identity.Credentials
	Uplink      *uplink.Uplink
	// Halting is set when the node is about to go down.
	Halting *event.Value[bool]
}

// HaltTimeout is time enough for Run to return once Halting is set, unless something is stuck.
const HaltTimeout = worker.MaxHaltGrace + 30*time.Second

// Run follows the node's assignment until ctx ends. Once Halting is set, it lets the pods finish
// while the control plane still runs. Then it stops that, which hands over any lead, and returns nil.
func (r *Roleserver) Run(ctx context.Context) error {
	assignment := &r.Uplink.Assignment
	consensus := supervisor.Start(ctx, "consensus", supervisor.While(assignment, seat, r.consensus))
	controller := supervisor.Start(ctx, "controller", supervisor.While(assignment, controllerWished, r.controller))
	worker := supervisor.Start(ctx, "worker", supervisor.While(assignment, workerWish, r.worker))

	go report(ctx, consensus, &r.Uplink.Running, func(roles *pb.Roles, role *pb.Roles_ConsensusMember) { roles.ConsensusMember = role })
	go report(ctx, controller, &r.Uplink.Running, func(roles *pb.Roles, role *pb.Roles_KubernetesController) { roles.KubernetesController = role })
	go report(ctx, worker, &r.Uplink.Running, func(roles *pb.Roles, role *pb.Roles_KubernetesWorker) { roles.KubernetesWorker = role })
	supervisor.Healthy(ctx)
	if _, err := r.Halting.Await(ctx, nil); err != nil {
		return err
	}
	for status := range worker.Watch(ctx) {
		if status.State == supervisor.StateDone || status.State == supervisor.StateIdle {
			return nil
		}
	}
	return ctx.Err()
}

// seat is the consensus role's key: the member ID, or zero for none.
func seat(a *storedv1.Assignment) (uint64, bool) {
	assigned := a.GetWatched().GetNode().GetSeat().GetMemberId()
	if uplink.Confirmed(a) {
		return assigned, true
	}
	// Until a curator speaks, etcd's data is believed over the assignment, and none is erased.
	held := cmp.Or(consensus.SavedSeat(), assigned)
	return held, held != 0
}

func (r *Roleserver) consensus(ctx context.Context, memberID uint64) error {
	if memberID == 0 {
		return consensus.Erase(ctx)
	}
	member := &consensus.Member{
		ID:          memberID,
		Credentials: r.Credentials,
		QuotaBytes:  r.watched().GetSettings().GetEtcd().GetQuotaBytes(),
		Curator:     r.Uplink.Curator,
		Backends:    &r.Uplink.Backends,
	}
	return member.Run(ctx)
}

// controllerWished holds only once the node votes, since an apiserver cannot use a learner.
func controllerWished(a *storedv1.Assignment) (struct{}, bool) {
	node := a.GetWatched().GetNode()
	return struct{}{}, node.GetRoles().GetKubernetesController() != nil && node.GetSeat() != nil && !node.GetSeat().GetLearner()
}

func (r *Roleserver) controller(ctx context.Context, _ struct{}) error {
	watched := r.watched()
	return r.Uplink.AtEachAddress(ctx, func(ctx context.Context, address netip.Addr) error {
		c := &controller.Controller{
			NodeID:       r.Credentials.ID(),
			Name:         watched.GetNode().GetName(),
			Address:      address,
			Settings:     watched.GetSettings(),
			Curator:      r.Uplink.Curator,
			EtcdEndpoint: consensus.Endpoint,
		}
		return c.Run(ctx)
	})
}

// workerWish is the worker role's key: whether to run it, or to clear it away. Pods are left alone
// until the node knows which.
func workerWish(a *storedv1.Assignment) (wished, known bool) {
	return a.GetWatched().GetNode().GetRoles().GetKubernetesWorker() != nil, a.GetWatched() != nil
}

func (r *Roleserver) worker(ctx context.Context, wished bool) error {
	if !wished {
		if !worker.Remains() {
			return nil
		}
		return worker.Teardown(ctx)
	}
	watched := r.watched()
	podCIDR, err := netip.ParsePrefix(watched.GetNode().GetPodCidr())
	if err != nil {
		return err
	}
	return r.Uplink.AtEachAddress(ctx, func(ctx context.Context, address netip.Addr) error {
		w := &worker.Worker{
			NodeID:   r.Credentials.ID(),
			Name:     watched.GetNode().GetName(),
			Address:  address,
			PodCIDR:  podCIDR,
			Settings: watched.GetSettings(),
			Curator:  r.Uplink.Curator,
			Backends: &r.Uplink.Backends,
			Halting:  r.Halting,
		}
		return w.Run(ctx)
	})
}

func (r *Roleserver) watched() *pb.WatchNodeResponse { return r.Uplink.Assignment.Get().GetWatched() }

// report lists a role as running from when its service is healthy until it is idle or done. So a
// role stays listed while it stops, and while what it left behind is cleared away.
func report[Role any](ctx context.Context, service *supervisor.Child, running *event.Value[*pb.Roles], set func(*pb.Roles, *Role)) {
	for status := range service.Watch(ctx) {
		var role *Role
		switch status.State {
		case supervisor.StateHealthy:
			role = new(Role)
		case supervisor.StateIdle, supervisor.StateDone:
		default:
			continue
		}
		running.Update(func(roles *pb.Roles) *pb.Roles {
			next := &pb.Roles{}
			proto.Merge(next, roles)
			set(next, role)
			return next
		})
	}
}
