package membership

import (
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

// CheckRoles says why node's record, with its new roles, cannot take the place of the present one.
func CheckRoles(r *store.Records, node *pb.Node, alive map[string]bool) error {
	name, roles := node.GetName(), node.GetRoles()
	wasMember := r.Nodes[node.GetId()].GetRoles().GetConsensusMember() != nil
	switch {
	case node.GetState() == pb.NodeState_NODE_STATE_NEW:
		return status.Errorf(codes.FailedPrecondition, "%s is waiting for approval: approve it first", name)
	case node.GetState() == pb.NodeState_NODE_STATE_LEAVING:
		return status.Errorf(codes.FailedPrecondition, "%s is being deleted", name)
	case roles.GetKubernetesController() != nil && roles.GetConsensusMember() == nil:
		return status.Errorf(codes.FailedPrecondition,
			"%s would be a KubernetesController but no ConsensusMember: add or remove the two roles together", name)
	case wasMember && roles.GetConsensusMember() == nil:
		return CheckDeparture(r, node, alive)
	case !wasMember && roles.GetConsensusMember() != nil:
		return CheckRoomForMember(r)
	}
	return nil
}

// CheckRoomForMember says why there cannot be one member more.
func CheckRoomForMember(r *store.Records) error {
	members := 0
	for _, node := range r.Nodes {
		if node.GetRoles().GetConsensusMember() != nil && node.GetState() != pb.NodeState_NODE_STATE_NEW {
			members++
		}
	}
	if members >= MaxMembers {
		return status.Errorf(codes.FailedPrecondition, "the cluster has %d ConsensusMembers, which is the limit: remove one first", members)
	}
	return nil
}

// CheckDeparture says why etcd cannot do without node. Members that are already on their way out
// count as gone, so two removals that race cannot each rely on the other's member.
func CheckDeparture(r *store.Records, node *pb.Node, alive map[string]bool) error {
	if !store.IsVoter(node) {
		return nil
	}
	var staying, silent []string
	for id, other := range r.Nodes {
		if id != node.GetId() && store.IsVoter(other) && store.ShouldBeMember(other) {
			staying = append(staying, id)
			if !alive[id] {
				silent = append(silent, other.GetName())
			}
		}
	}
	if len(staying) == 0 {
		return status.Errorf(codes.FailedPrecondition,
			"%s is the last ConsensusMember: give that role to another node first, and let it join", node.GetName())
	}
	if SpareMembers(staying, alive) < 0 {
		slices.Sort(silent)
		return status.Errorf(codes.FailedPrecondition,
			"etcd would lose its quorum without %s, since there is no answer from %s: bring back or remove what is down first",
			node.GetName(), strings.Join(silent, ", "))
	}
	return nil
}

// SpareMembers returns how many more of voters can fail before quorum is lost. It is negative if
// they have none, or are none.
func SpareMembers(voters []string, alive map[string]bool) int {
	spare := -(len(voters)/2 + 1)
	for _, id := range voters {
		if alive[id] {
			spare++
		}
	}
	return spare
}
