// Package roleserver runs what a node's roles call for, and reports what really runs.
//
// Each role is one supervisor.While over the node's assignment. Its key holds exactly what the role
// was started with, so a change to anything else, such as another role, does not disturb it.
package roleserver

import (
	"cmp"
	"context"
	"errors"
	"io"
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
	// Tree is the one in which Run is the service "roleserver".
	Tree *supervisor.Tree
}

// HaltTimeout is time enough for Run to return once Halting is set, unless something is stuck.
const HaltTimeout = worker.MaxHaltGrace + 30*time.Second

// run is Run within one epoch.
func (r *Roleserver) run(ctx context.Context, epoch uint64) error {
	assignment := &r.Uplink.Assignment
	consensus := startRole(ctx, "consensus", assignment, since(epoch, seat), r.consensus)
	controller := startRole(ctx, "controller", assignment, since(epoch, controllerWished), r.controller)
	worker := startRole(ctx, "worker", assignment, workerWish, r.worker)
	supervisor.Start(ctx, "settings", supervisor.While(assignment, generation, func(ctx context.Context, generation uint64) error {
		return r.vouch(ctx, generation, consensus, controller, worker)
	}))

	go report(ctx, consensus.child, &r.Uplink.Running, func(roles *pb.Roles, role *pb.Roles_ConsensusMember) { roles.ConsensusMember = role })
	go report(ctx, controller.child, &r.Uplink.Running, func(roles *pb.Roles, role *pb.Roles_KubernetesController) { roles.KubernetesController = role })
	go report(ctx, worker.child, &r.Uplink.Running, func(roles *pb.Roles, role *pb.Roles_KubernetesWorker) { roles.KubernetesWorker = role })
	supervisor.Healthy(ctx)
	if _, err := r.Halting.Await(ctx, nil); err != nil {
		return err
	}
	for status := range worker.child.Watch(ctx) {
		if status.State == supervisor.StateDone || status.State == supervisor.StateIdle {
			return nil
		}
	}
	return ctx.Err()
}

// LoadImage is [worker.LoadImage].
func LoadImage(ctx context.Context, archive io.Reader, name string) ([]string, error) {
	return worker.LoadImage(ctx, archive, name)
}

// seatKey is the consensus role's key. A member ID of zero is no seat.
type seatKey struct {
	memberID uint64
	quota    int64
	// awaited is set while the node has the role but no seat, as between a damaged one and the next.
	awaited bool
}

func seat(a *storedv1.Assignment) (seatKey, bool) {
	key := seatKey{memberID: a.GetWatched().GetNode().GetSeat().GetMemberId(), quota: a.GetWatched().GetSettings().GetEtcd().GetQuotaBytes()}
	if uplink.Confirmed(a) {
		key.awaited = key.memberID == 0 && a.GetWatched().GetNode().GetRoles().GetConsensusMember() != nil
		return key, true
	}
	// Until a curator speaks, etcd's data is believed over the assignment, and none is erased.
	key.memberID = cmp.Or(consensus.SavedSeat(), key.memberID)
	return key, key.memberID != 0
}

func (r *Roleserver) consensus(ctx context.Context, key seatKey) error {
	if key.awaited {
		return consensus.Erase(ctx)
	}
	if key.memberID == 0 {
		return errors.Join(consensus.Erase(ctx), consensus.EraseAside())
	}
	member := &consensus.Member{
		ID:          key.memberID,
		Credentials: r.Credentials,
		QuotaBytes:  key.quota,
		Curator:     r.Uplink.Curator,
		Backends:    &r.Uplink.Backends,
	}
	// etcd would go on writing to its peers over connections from the old address, which lead nowhere.
	return r.Uplink.AtEachAddress(ctx, func(ctx context.Context, _ netip.Addr) error { return member.Run(ctx) })
}

// controllerWished holds only once the node votes, since an apiserver cannot use a learner.
func controllerWished(a *storedv1.Assignment) (concern, bool) {
	node := a.GetWatched().GetNode()
	return controllerConcern(a), node.GetRoles().GetKubernetesController() != nil && node.GetSeat() != nil && !node.GetSeat().GetLearner()
}

func (r *Roleserver) controller(ctx context.Context, key concern) error {
	watched := r.watched()
	settings, err := key.settings()
	if err != nil {
		return err
	}
	return r.Uplink.AtEachAddress(ctx, func(ctx context.Context, address netip.Addr) error {
		c := &controller.Controller{
			NodeID:       r.Credentials.ID(),
			Name:         watched.GetNode().GetName(),
			Address:      address,
			Settings:     settings,
			Curator:      r.Uplink.Curator,
			Users:        &r.Uplink.Users,
			EtcdEndpoint: consensus.Endpoint,
		}
		return c.Run(ctx)
	})
}

// workerWish is the worker role's key: the settings to run it with, or none, to clear it away. Pods
// are left alone until the node knows which.
func workerWish(a *storedv1.Assignment) (key concern, known bool) {
	if a.GetWatched().GetNode().GetRoles().GetKubernetesWorker() == nil {
		return "", a.GetWatched() != nil
	}
	return workerConcern(a), true
}

func (r *Roleserver) worker(ctx context.Context, key concern) error {
	if key == "" {
		if !worker.Remains() {
			return nil
		}
		return worker.Teardown(ctx)
	}
	watched := r.watched()
	settings, err := key.settings()
	if err != nil {
		return err
	}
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
			Settings: settings,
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
