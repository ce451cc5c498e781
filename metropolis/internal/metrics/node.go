package metrics

import (
	"cmp"

	"metropolis.local/pkg/supervisor"
	"metropolis.local/pkg/tinylb"
	pb "metropolis.local/proto/metropolis/v1"
)

func (p Page) node(self *pb.Node) {
	p.Gauge("metropolis_node_info", "Always 1. The labels say which node this is.", 1,
		"id", self.GetId(), "name", self.GetName(), "version", self.GetStatus().GetVersion())
	p.roles("metropolis_node_role_wished", "Whether the node has been given a role.", self.GetRoles())
	p.roles("metropolis_node_role_running", "Whether the node runs a role.", self.GetStatus().GetRunning())
}

func (p Page) roles(name, help string, roles *pb.Roles) {
	p.Flag(name, help, roles.GetConsensusMember() != nil, "role", "ConsensusMember")
	p.Flag(name, help, roles.GetKubernetesController() != nil, "role", "KubernetesController")
	p.Flag(name, help, roles.GetKubernetesWorker() != nil, "role", "KubernetesWorker")
}

func (p Page) services(tree *supervisor.Tree) {
	for _, s := range tree.Snapshot() {
		path := cmp.Or(s.Path, "(root)") // To Prometheus, an empty label is none.
		p.Gauge("metropolis_service_state", "1 for the state that a service is in.", 1, "service", path, "state", s.State.String())
		p.Counter("metropolis_service_restarts_total", "Times that a service was run again after a failure.", float64(s.Restarts), "service", path)
	}
}

func (p Page) balancers(tree *supervisor.Tree) {
	for path, meter := range supervisor.Offers[tinylb.Meter](tree) {
		stats, usable := meter(), 0
		for _, b := range stats.Backends {
			labels := []string{"service", path, "backend", b.Name, "address", b.Address}
			p.Flag("metropolis_balancer_backend_up", "0 if a backend failed its latest probe.", !b.Failing, labels...)
			p.Gauge("metropolis_balancer_open_connections", "Connections that a backend carries.", float64(b.Open), labels...)
			p.Counter("metropolis_balancer_connections_total", "Connections given to a backend.", float64(b.Connections), labels...)
			p.Counter("metropolis_balancer_resets_total", "Connections taken from a failing backend.", float64(b.Resets), labels...)
			if !b.Failing {
				usable++
			}
		}
		p.Gauge("metropolis_balancer_usable_backends", "Backends that are not failing.", float64(usable), "service", path)
		p.Counter("metropolis_balancer_refused_total", "Clients closed for want of a backend, or over the limit.", float64(stats.Refused), "service", path)
	}
}
