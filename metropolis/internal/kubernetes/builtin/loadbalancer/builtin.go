package loadbalancer

import (
	"context"
	"errors"
	"net/netip"

	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/network/announce"
	"metropolis.local/metropolis/internal/network/mesh"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// These files last as long as kube-proxy's rules, without which they are of no use.
const addressesFile, claimsFile = "/addresses", "/claims"

// Builtin is the load balancer.
func Builtin() builtin.Builtin {
	return builtin.Builtin{
		Name:        "load-balancer",
		Off:         (*pb.ClusterSettings_Builtins).GetDisableLoadBalancer,
		WorkerRules: []*rbac.PolicyRuleApplyConfiguration{builtin.Read("", "services"), builtin.Read("discovery.k8s.io", "endpointslices")},
		Controller: builtin.Half[builtin.Controller]{
			Reads: func(s *pb.ClusterSettings) *pb.ClusterSettings {
				return &pb.ClusterSettings{LoadBalancer: s.GetLoadBalancer(), Builtins: &pb.ClusterSettings_Builtins{
					DisablePodNetwork: s.GetBuiltins().GetDisablePodNetwork(), DisableDns: s.GetBuiltins().GetDisableDns(),
				}}
			},
			Run: allocate,
			Withdraw: func(ctx context.Context, c builtin.Controller) error {
				return Allocator{Client: c.Client, Namespace: identity.NetworkNamespace}.Withdraw(ctx)
			},
		},
		Worker: builtin.Half[builtin.Worker]{
			Reads: func(s *pb.ClusterSettings) *pb.ClusterSettings {
				return &pb.ClusterSettings{Builtins: &pb.ClusterSettings_Builtins{DisableKubeProxy: s.GetBuiltins().GetDisableKubeProxy()}}
			},
			Run: holdAddresses,
			Withdraw: func(_ context.Context, w builtin.Worker) error {
				return errors.Join(storage.Erase(w.Dir+addressesFile), storage.Erase(w.Dir+claimsFile))
			},
		},
		AttractsTraffic: true,
	}
}

func allocate(ctx context.Context, c builtin.Controller, s *pb.ClusterSettings) error {
	allocator := Allocator{Client: c.Client, Namespace: identity.NetworkNamespace, NodeAddresses: func() (all []netip.Addr) {
		for _, entry := range c.Roster() {
			if address, err := netip.ParseAddr(entry.GetAddress()); err == nil { // A new node has yet to report one.
				all = append(all, address)
			}
		}
		return all
	}}
	if s.GetBuiltins().GetDisablePodNetwork() {
		// With no gateway address, a worker serves its pods on its own.
		allocator.OwnPorts = []int32{ports.APIProxy}
		if !s.GetBuiltins().GetDisableDns() {
			allocator.OwnPorts = append(allocator.OwnPorts, ports.DNS)
		}
	}
	for _, text := range s.GetLoadBalancer().GetPools() {
		first, last, err := config.ParsePool(text)
		if err != nil {
			return err
		}
		allocator.Pools = append(allocator.Pools, Pool{First: first, Last: last})
	}
	return allocator.Run(ctx)
}

// holdAddresses announces this worker's share: those of the last run, until the API tells of others.
func holdAddresses(ctx context.Context, w builtin.Worker, s *pb.ClusterSettings) error {
	key, err := mesh.PrivateKey(w.NodeKey)
	if err != nil {
		return err
	}
	saved := &storedv1.Addresses{}
	if err := storage.LoadReplaceable(w.Dir+addressesFile, saved, supervisor.Log(ctx)); err != nil {
		return err
	}
	var addresses event.Value[*storedv1.Addresses]
	addresses.Set(saved)
	supervisor.Start(ctx, "watch", func(ctx context.Context) error {
		api, err := w.API.Await(ctx, nil)
		if err != nil {
			return err
		}
		return FollowAddresses(ctx, api.Agent, identity.NetworkNamespace, &addresses)
	})
	supervisor.Start(ctx, "save", func(ctx context.Context) error {
		supervisor.Healthy(ctx)
		for latest := range addresses.Watch(ctx) {
			if err := storage.Save(w.Dir+addressesFile, latest); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
	if !s.GetBuiltins().GetDisableKubeProxy() {
		if err := w.AwaitServiceRules(ctx); err != nil {
			return err
		}
	}
	return announce.Announcer{
		NodeID: w.NodeID, Name: w.Name, Address: w.Address, Key: key,
		Peers: w.Peers, Addresses: &addresses, LostAPI: w.LostAPI, LostCurators: w.LostCurators, ClaimsFile: w.Dir + claimsFile,
	}.Run(ctx)
}
