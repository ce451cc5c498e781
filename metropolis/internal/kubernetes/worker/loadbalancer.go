package worker

import (
	"context"
	"errors"

	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/builtin/loadbalancer"
	"metropolis.local/metropolis/internal/network/announce"
	"metropolis.local/metropolis/internal/network/mesh"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// These last as long as kube-proxy's rules, without which they are of no use.
const (
	addressesFile = runDir + "/addresses"
	claimsFile    = runDir + "/claims"
)

// loadBalancer holds this worker's share of the addresses: those of the last run, until the API tells of others.
func (s *session) loadBalancer(ctx context.Context, w *Worker) error {
	if w.Settings.GetBuiltins().GetDisableLoadBalancer() {
		return errors.Join(storage.Erase(addressesFile), storage.Erase(claimsFile))
	}
	key, err := mesh.PrivateKey(w.NodeKey)
	if err != nil {
		return err
	}
	saved := &storedv1.Addresses{}
	if err := storage.LoadReplaceable(addressesFile, saved, supervisor.Log(ctx)); err != nil {
		return err
	}
	var addresses event.Value[*storedv1.Addresses]
	addresses.Set(saved)
	supervisor.Start(ctx, "watch", withClient(&s.api, func(ctx context.Context, client kubernetes.Interface) error {
		return loadbalancer.FollowAddresses(ctx, client, identity.NetworkNamespace, &addresses)
	}))
	supervisor.Start(ctx, "save", func(ctx context.Context) error {
		supervisor.Healthy(ctx)
		for latest := range addresses.Watch(ctx) {
			if err := storage.Save(addressesFile, latest); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
	if !w.Settings.GetBuiltins().GetDisableKubeProxy() {
		if err := awaitServiceRules(ctx); err != nil {
			return err
		}
	}
	return announce.Announcer{
		NodeID: w.NodeID, Name: w.Name, Address: w.Address, Key: key,
		Peers: w.Peers, Addresses: &addresses, LostAPI: s.proxy.lostAPI, LostCurators: w.LostCurators, ClaimsFile: claimsFile,
	}.Run(ctx)
}
