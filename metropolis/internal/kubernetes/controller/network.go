package controller

import (
	"context"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime"
	core "k8s.io/client-go/applyconfigurations/core/v1"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/identity"
	"metropolis.local/metropolis/internal/kubernetes/loadbalancer"
	"metropolis.local/metropolis/internal/kubernetes/netpolicy"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/supervisor"
)

// networkBuiltins lets workers read what the controllers publish for policies
// and load balancers, and contend for the latter's addresses.
func networkBuiltins() []runtime.ApplyConfiguration {
	const name, namespace = "metropolis:worker-agent", identity.NetworkNamespace
	return []runtime.ApplyConfiguration{
		core.Namespace(namespace),
		rbac.Role(name, namespace).WithRules(
			read("", "configmaps"),
			read("coordination.k8s.io", "leases").WithVerbs("create", "update"),
		),
		rbac.RoleBinding(name, namespace).WithSubjects(subject(rbacv1.GroupKind, identity.WorkerAgentsGroup)).WithRoleRef(roleRef("Role", name)),
	}
}

// publishPods serves the workers' network policy, or clears up after it.
func (c *Controller) publishPods(agent *agent) supervisor.Service {
	publisher := netpolicy.Publisher{Client: agent.typed, Namespace: identity.NetworkNamespace}
	if builtins := c.Settings.GetBuiltins(); builtins.GetDisableNetworkPolicy() || builtins.GetDisablePodNetwork() {
		return publisher.Withdraw
	}
	return publisher.Run
}

// allocateAddresses serves load balancers, or clears up after them.
func (c *Controller) allocateAddresses(agent *agent, roster *roster) supervisor.Service {
	return func(ctx context.Context) error {
		allocator := loadbalancer.Allocator{Client: agent.typed, Namespace: identity.NetworkNamespace, NodeAddresses: roster.addresses}
		if c.Settings.GetBuiltins().GetDisableLoadBalancer() {
			return allocator.Withdraw(ctx)
		}
		if c.Settings.GetBuiltins().GetDisablePodNetwork() {
			// With no gateway address, a worker serves its pods on its own.
			allocator.OwnPorts = []int32{ports.APIProxy}
			if !c.Settings.GetBuiltins().GetDisableDns() {
				allocator.OwnPorts = append(allocator.OwnPorts, ports.DNS)
			}
		}
		for _, text := range c.Settings.GetLoadBalancer().GetPools() {
			first, last, err := config.ParsePool(text)
			if err != nil {
				return err
			}
			allocator.Pools = append(allocator.Pools, loadbalancer.Pool{First: first, Last: last})
		}
		return allocator.Run(ctx)
	}
}
