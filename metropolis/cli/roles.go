package cli

import (
	"fmt"
	"slices"
	"strings"

	pb "metropolis.local/proto/metropolis/v1"
)

type role string

const (
	consensusMember      role = "ConsensusMember"
	kubernetesController role = "KubernetesController"
	kubernetesWorker     role = "KubernetesWorker"
)

const roleWords = "ConsensusMember (cm, etcd), KubernetesController (kc, control-plane) and KubernetesWorker (kw, worker)"

// roleSet is sorted, and has no repeats.
type roleSet []role

func (set roleSet) has(r role) bool { return slices.Contains(set, r) }

func (set roleSet) String() string {
	names := make([]string, len(set))
	for i, r := range set {
		names[i] = string(r)
	}
	return strings.Join(names, ",")
}

// parseRoles reads a list such as "cm,KubernetesController".
func parseRoles(text string) (roleSet, error) {
	var set roleSet
	for word := range strings.SplitSeq(text, ",") {
		switch strings.ToLower(strings.TrimSpace(word)) {
		case "cm", "consensusmember", "etcd":
			set = append(set, consensusMember)
		case "kc", "kubernetescontroller", "control-plane":
			set = append(set, kubernetesController)
		case "kw", "kubernetesworker", "worker":
			set = append(set, kubernetesWorker)
		default:
			return nil, fmt.Errorf("unknown role %q: the roles are %s", word, roleWords)
		}
	}
	slices.Sort(set)
	return slices.Compact(set), nil
}

func rolesOf(roles *pb.Roles) roleSet {
	var set roleSet
	if roles.GetConsensusMember() != nil {
		set = append(set, consensusMember)
	}
	if roles.GetKubernetesController() != nil {
		set = append(set, kubernetesController)
	}
	if roles.GetKubernetesWorker() != nil {
		set = append(set, kubernetesWorker)
	}
	return set
}

func (set roleSet) proto() *pb.Roles {
	roles := &pb.Roles{}
	if set.has(consensusMember) {
		roles.ConsensusMember = &pb.Roles_ConsensusMember{}
	}
	if set.has(kubernetesController) {
		roles.KubernetesController = &pb.Roles_KubernetesController{}
	}
	if set.has(kubernetesWorker) {
		roles.KubernetesWorker = &pb.Roles_KubernetesWorker{}
	}
	return roles
}

// holds reports whether a node has been given a role, whether or not it runs yet.
func holds(node *pb.Node, r role) bool {
	return rolesOf(node.GetRoles()).has(r)
}

func holders(nodes []*pb.Node, r role) []*pb.Node {
	return slices.DeleteFunc(slices.Clone(nodes), func(node *pb.Node) bool { return !holds(node, r) })
}

func dead(node *pb.Node) bool {
	return node.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT
}
