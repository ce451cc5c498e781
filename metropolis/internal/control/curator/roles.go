package curator

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) UpdateNodeRoles(ctx context.Context, request *pb.UpdateNodeRolesRequest) (*pb.UpdateNodeRolesResponse, error) {
	// A member holds every key.
	if request.ConsensusMember != nil || request.KubernetesController != nil {
		if err := s.store.admitted.Get().Check(rpc.CallerOf(ctx), pb.Permission_PERMISSION_ADMIN); err != nil {
			return nil, err
		}
	}
	if request.GetConsensusMember() {
		if err := s.checkRoomForData(ctx, request.GetNode()); err != nil {
			return nil, err
		}
	}
	var alive map[string]bool
	if request.ConsensusMember != nil && !request.GetConsensusMember() {
		alive = s.callRoll(ctx)
	}
	var response pb.UpdateNodeRolesResponse
	return &response, s.store.edit(ctx, func(r *records, b *batch) error {
		node, err := r.selected(request.GetNode())
		if err != nil {
			return err
		}
		if node.Roles == nil {
			node.Roles = &pb.Roles{}
		}
		setRole(&node.Roles.ConsensusMember, request.ConsensusMember)
		setRole(&node.Roles.KubernetesController, request.KubernetesController)
		setRole(&node.Roles.KubernetesWorker, request.KubernetesWorker)
		response.Node = r.describe(node)
		if proto.Equal(node, r.nodes[node.GetId()]) {
			return nil
		}
		if err := r.checkRoles(node, alive); err != nil || request.GetDryRun() {
			return err
		}
		b.put(nodeKey+node.GetId(), node)
		return nil
	})
}

func setRole[Role any](role **Role, hold *bool) {
	switch {
	case hold == nil:
	case !*hold:
		*role = nil
	case *role == nil:
		*role = new(Role)
	}
}

// checkRoles says why node's record, with its new roles, cannot take the place of the present one.
func (r *records) checkRoles(node *pb.Node, alive map[string]bool) error {
	name, roles := node.GetName(), node.GetRoles()
	wasMember := r.nodes[node.GetId()].GetRoles().GetConsensusMember() != nil
	switch {
	case node.GetState() == pb.NodeState_NODE_STATE_NEW:
		return status.Errorf(codes.FailedPrecondition, "%s is waiting for approval: approve it first", name)
	case node.GetState() == pb.NodeState_NODE_STATE_LEAVING:
		return status.Errorf(codes.FailedPrecondition, "%s is being deleted", name)
	case roles.GetKubernetesController() != nil && roles.GetConsensusMember() == nil:
		return status.Errorf(codes.FailedPrecondition,
			"%s would be a KubernetesController but no ConsensusMember: add or remove the two roles together", name)
	case wasMember && roles.GetConsensusMember() == nil:
		return r.checkDeparture(node, alive)
	case !wasMember && roles.GetConsensusMember() != nil:
		return r.checkRoomForMember()
	}
	return nil
}

func (r *records) checkRoomForMember() error {
	members := 0
	for _, node := range r.nodes {
		if node.GetRoles().GetConsensusMember() != nil && node.GetState() != pb.NodeState_NODE_STATE_NEW {
			members++
		}
	}
	if members >= MaxMembers {
		return status.Errorf(codes.FailedPrecondition, "the cluster has %d ConsensusMembers, which is the limit: remove one first", members)
	}
	return nil
}

// checkDeparture says why etcd cannot do without node. Members that are already on their way out
// count as gone, so two removals that race cannot each rely on the other's member.
func (r *records) checkDeparture(node *pb.Node, alive map[string]bool) error {
	if !isVoter(node) {
		return nil
	}
	var staying, silent []string
	for id, other := range r.nodes {
		if id != node.GetId() && isVoter(other) && wantsSeat(other) {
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
	if spareMembers(staying, alive) < 0 {
		slices.Sort(silent)
		return status.Errorf(codes.FailedPrecondition,
			"etcd would lose its quorum without %s, since there is no answer from %s: bring back or remove what is down first",
			node.GetName(), strings.Join(silent, ", "))
	}
	return nil
}
