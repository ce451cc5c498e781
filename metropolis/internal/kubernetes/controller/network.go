package controller

import (
	"context"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime"
	core "k8s.io/client-go/applyconfigurations/core/v1"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/kubernetes/builtin/loadbalancer"
	"metropolis.local/metropolis/internal/kubernetes/builtin/netpolicy"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// networkBuiltins lets workers read what the controllers publish for policies and load balancers.
// With leases they may also contend for the latter's addresses, as those of release 23814d7 do.
func networkBuiltins(leases bool) []runtime.ApplyConfiguration {
	const name, namespace = "metropolis:worker-agent", identity.NetworkNamespace
	role := rbac.Role(name, namespace).WithRules(read("", "configmaps"))
	if leases {
		role.WithRules(read("coordination.k8s.io", "leases").WithVerbs("create", "update"))
	}
	return []runtime.ApplyConfiguration{
		core.Namespace(namespace),
		role,
		rbac.RoleBinding(name, namespace).WithSubjects(subject(rbacv1.GroupKind, identity.WorkerAgentsGroup)).WithRoleRef(roleRef("Role", name)),
	}
}

// publishPods serves the workers' network policy, or clears up after it.
func (c *Controller) publishPods(agent *agent) supervisor.Service {
	part := func(s *pb.ClusterSettings) *pb.ClusterSettings {
		off := s.GetBuiltins().GetDisableNetworkPolicy() || s.GetBuiltins().GetDisablePodNetwork()
		return &pb.ClusterSettings{Builtins: &pb.ClusterSettings_Builtins{DisableNetworkPolicy: off}}
	}
	return config.Reading(c.Latest, part, func(ctx context.Context, s *pb.ClusterSettings) error {
		publisher := netpolicy.Publisher{Client: agent.typed, Namespace: identity.NetworkNamespace}
		if s.GetBuiltins().GetDisableNetworkPolicy() {
			return publisher.Withdraw(ctx)
		}
		return publisher.Run(ctx)
	})
}

// allocateAddresses serves load balancers, or clears up after them.
func (c *Controller) allocateAddresses(agent *agent, roster *roster) supervisor.Service {
	part := func(s *pb.ClusterSettings) *pb.ClusterSettings {
		return &pb.ClusterSettings{LoadBalancer: s.GetLoadBalancer(), Builtins: &pb.ClusterSettings_Builtins{
			DisableLoadBalancer: s.GetBuiltins().GetDisableLoadBalancer(),
			DisablePodNetwork:   s.GetBuiltins().GetDisablePodNetwork(),
			DisableDns:          s.GetBuiltins().GetDisableDns(),
		}}
	}
	return config.Reading(c.Latest, part, func(ctx context.Context, s *pb.ClusterSettings) error {
		allocator := loadbalancer.Allocator{Client: agent.typed, Namespace: identity.NetworkNamespace, NodeAddresses: roster.addresses}
		if s.GetBuiltins().GetDisableLoadBalancer() {
			return allocator.Withdraw(ctx)
		}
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
			allocator.Pools = append(allocator.Pools, loadbalancer.Pool{First: first, Last: last})
		}
		return allocator.Run(ctx)
	})
}
