// Package targets lists what Prometheus is to scrape.
package targets

import (
	"maps"
	"slices"

	"metropolis.local/metropolis/internal/ports"
	pb "metropolis.local/proto/metropolis/v1"
)

// A Group is one entry, for Prometheus' file_sd_configs or http_sd_configs.
type Group struct {
	Targets []string          `json:"targets"`
	Labels  map[string]string `json:"labels"`
}

// Of goes by what each node should run, so that what does not is a target that is down.
func Of(settings *pb.ClusterSettings, nodes []*pb.Node) []Group {
	groups := []Group{}
	for _, node := range nodes {
		address := node.GetStatus().GetExternalAddress()
		if node.GetState() != pb.NodeState_NODE_STATE_UP || address == "" {
			continue
		}
		add := func(job, path string) {
			groups = append(groups, Group{
				Targets: []string{ports.On(address, ports.Metrics)},
				Labels:  map[string]string{"cluster": settings.GetName(), "instance": node.GetName(), "job": job, "__metrics_path__": path},
			})
		}
		add("metropolis", "/metrics")
		for _, component := range components(settings, node) {
			add(component, "/metrics/"+component)
		}
	}
	return groups
}

func components(settings *pb.ClusterSettings, node *pb.Node) (names []string) {
	if node.GetRoles().GetConsensusMember() != nil {
		names = append(names, "etcd")
	}
	if node.GetRoles().GetKubernetesController() != nil {
		names = append(names, "apiserver", "controller-manager", "scheduler")
	}
	if node.GetRoles().GetKubernetesWorker() != nil {
		names = append(names, "kubelet", "cadvisor")
		if !settings.GetBuiltins().GetDisableKubeProxy() {
			names = append(names, "kube-proxy")
		}
	}
	return names
}

// Known describes the nodes as one of them knows them with no curator: by its peers, and by etcd's members.
func Known(peers map[string]*pb.Peer, backends *pb.Backends) (nodes []*pb.Node) {
	for _, id := range slices.Sorted(maps.Keys(peers)) {
		peer, roles := peers[id], &pb.Roles{}
		if peer.GetAnnouncing() != pb.Announcing_ANNOUNCING_NOTHING {
			roles.KubernetesWorker = &pb.Roles_KubernetesWorker{}
		}
		if i := slices.IndexFunc(backends.GetMembers(), func(b *pb.Backend) bool { return b.GetNodeId() == id }); i >= 0 {
			roles.ConsensusMember = &pb.Roles_ConsensusMember{}
			if backends.GetMembers()[i].GetApiserver() {
				roles.KubernetesController = &pb.Roles_KubernetesController{}
			}
		}
		nodes = append(nodes, &pb.Node{Name: peer.GetName(), State: pb.NodeState_NODE_STATE_UP, Roles: roles, Status: &pb.NodeStatus{ExternalAddress: peer.GetAddress()}})
	}
	return nodes
}
