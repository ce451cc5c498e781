package node

import (
	"context"
	"time"

	"metropolis.local/metropolis/internal/machine"
	"metropolis.local/metropolis/internal/roleserver"
	"metropolis.local/pkg/supervisor"
)

// power is the service that takes the node down when its operator or its button asks. The roles
// stop first, while they still have the network and the curatorproxy.
func (n *node) power(ctx context.Context) error {
	supervisor.Healthy(ctx)
	action, err := n.machine.Going.Await(ctx, nil)
	if err != nil {
		return err
	}
	supervisor.Log(ctx).Info("going down, to " + string(action))
	n.halting.Set(true)
	if roles := n.roles.Get(); roles != nil && !awaitDone(ctx, roles, roleserver.HaltTimeout) {
		supervisor.Log(ctx).Error("the roles have not stopped in time, and are cut short")
	}
	return machine.Halt(action)
}

func awaitDone(ctx context.Context, service *supervisor.Child, timeout time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for status := range service.Watch(ctx) {
		// It is idle while it waits for an address or the clock.
		if status.State == supervisor.StateDone || status.State == supervisor.StateIdle {
			return true
		}
	}
	return false
}
