package node

import (
	"context"
	"errors"
	"os"
	"syscall"

	"metropolis.local/metropolis/internal/control/consensus"
	"metropolis.local/metropolis/node/internal/rebuild"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

var errRebuilt = errors.New("the node has been rebuilt")

// run runs the tree until ctx ends. After a rebuild it starts the node process anew in place,
// which pods outlive.
func (n *node) run(ctx context.Context) error {
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	n.rolesStopped.Set(false)
	n.rebuilder = &rebuild.Server{
		Status:    n.status,
		Settings:  func() *pb.ClusterSettings { return n.uplink.Assignment.Get().GetWatched().GetSettings() },
		Address:   n.machine.Address.Get,
		Etcd:      n.etcdMonitor.Read,
		Count:     consensus.Count,
		StopRoles: n.stopRoles,
		Restart:   func() { stop(errRebuilt) },
	}
	if err := n.tree.Run(running, n.boot); err != nil || ctx.Err() != nil || !errors.Is(context.Cause(running), errRebuilt) {
		return err
	}
	return syscall.Exec("/proc/self/exe", os.Args, os.Environ())
}

func (n *node) stopRoles(ctx context.Context) (resume func(), err error) {
	resume = func() { n.rolesStopped.Set(false) }
	roles, err := n.roles.Await(ctx, nil)
	if err != nil {
		return resume, err
	}
	n.rolesStopped.Set(true)
	return resume, roles.Resting(ctx)
}

func (n *node) unlessStopped(s supervisor.Service) supervisor.Service {
	running := func(stopped bool) (struct{}, bool) { return struct{}{}, !stopped }
	return supervisor.While(&n.rolesStopped, running, func(ctx context.Context, _ struct{}) error { return s(ctx) })
}
