package netpolicy

import (
	"context"

	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

// Builtin is the enforcement of NetworkPolicy.
func Builtin() builtin.Builtin {
	removeRules := func() error { return nft.Delete(Table) }
	return builtin.Builtin{
		Name: "policy",
		// The rules know only the links of our own pod network.
		Off: func(b *pb.ClusterSettings_Builtins) bool {
			return b.GetDisableNetworkPolicy() || b.GetDisablePodNetwork()
		},
		WorkerRules: []*rbac.PolicyRuleApplyConfiguration{builtin.Read("", "namespaces"), builtin.Read("networking.k8s.io", "networkpolicies")},
		Controller: builtin.Half[builtin.Controller]{
			Run: func(ctx context.Context, c builtin.Controller, _ *pb.ClusterSettings) error {
				return publisherOn(c).Run(ctx)
			},
			Withdraw: func(ctx context.Context, c builtin.Controller) error { return publisherOn(c).Withdraw(ctx) },
		},
		Guard: func(ctx context.Context, w builtin.Worker, _ *pb.ClusterSettings) error {
			return enforcerOn(w).Guard(ctx)
		},
		Worker: builtin.Half[builtin.Worker]{
			Run: func(ctx context.Context, w builtin.Worker, _ *pb.ClusterSettings) error {
				api, err := w.API.Await(ctx, nil)
				if err != nil {
					return err
				}
				return enforcerOn(w).Run(ctx, api.Agent)
			},
			Withdraw: func(context.Context, builtin.Worker) error { return removeRules() },
		},
		Teardown: removeRules,
	}
}

func publisherOn(c builtin.Controller) Publisher {
	return Publisher{Client: c.Client, Namespace: identity.NetworkNamespace}
}

func enforcerOn(w builtin.Worker) *Enforcer {
	return &Enforcer{Namespace: identity.NetworkNamespace, PodCIDR: w.PodCIDR, Gateway: w.Gateway, CNIResults: builtin.CNIResults}
}
