package worker

import (
	"context"
	"errors"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"metropolis.local/metropolis/internal/kubernetes/builtin/netpolicy"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

// cniResults is where containerd's CNI library records each pod's link.
const cniResults = "/var/lib/cni/results"

// startPolicy returns once no pod can start unprotected.
func (w *Worker) startPolicy(ctx context.Context, api *event.Value[*rest.Config]) error {
	var guarded event.Value[struct{}]
	supervisor.Start(ctx, "policy", w.reading(readByPolicy, func(ctx context.Context, w *Worker) error {
		// The rules know only the links of our own pod network.
		if builtins := w.Settings.GetBuiltins(); builtins.GetDisableNetworkPolicy() || builtins.GetDisablePodNetwork() {
			guarded.Set(struct{}{})
			return deleteTables(netpolicy.Table)
		}
		enforcer := netpolicy.Enforcer{Namespace: identity.NetworkNamespace, PodCIDR: w.PodCIDR, Gateway: w.gateway(), CNIResults: cniResults}
		if err := enforcer.Guard(ctx); err != nil {
			return err
		}
		guarded.Set(struct{}{})
		return withClient(api, enforcer.Run)(ctx)
	}))
	_, err := guarded.Await(ctx, nil)
	return err
}

// withClient returns a service that calls run once the API can be reached.
func withClient(api *event.Value[*rest.Config], run func(context.Context, kubernetes.Interface) error) supervisor.Service {
	return func(ctx context.Context) error {
		config, err := api.Await(ctx, nil)
		if err != nil {
			return err
		}
		client, err := newClient(config)
		if err != nil {
			return err
		}
		return run(ctx, client)
	}
}

// freeBind listens on the gateway address even while no link holds it.
func freeBind() *net.ListenConfig {
	return &net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		var set error
		err := conn.Control(func(fd uintptr) { set = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) })
		return errors.Join(err, set)
	}}
}
