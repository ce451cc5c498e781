package faults

import (
	"math/rand/v2"
	"slices"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

type roles struct{ member, controller, worker bool }

func rolesOf(r *pb.Roles) roles {
	return roles{r.GetConsensusMember() != nil, r.GetKubernetesController() != nil, r.GetKubernetesWorker() != nil}
}

// survey is a settled cluster, from which an opening picks what an operator could fairly do.
type survey struct {
	nodes  map[string]*pb.Node // by name
	leader string
}

func (r *run) survey() (s survey) {
	cluster.Eventually(r.t, "the nodes' records", func() (err error) {
		s.nodes, err = r.traffic.nodes()
		return err
	})
	s.leader = r.AwaitMembers(r.t, s.members()...).Curator
	return s
}

func (s survey) roles(name string) roles { return rolesOf(s.nodes[name].GetRoles()) }

func (s survey) selector(name string) *pb.NodeSelector { return selectID(s.nodes[name].GetId()) }

func selectID(id string) *pb.NodeSelector { return &pb.NodeSelector{By: &pb.NodeSelector_Id{Id: id}} }

func (s survey) holders(holds func(roles) bool) []string {
	return slices.DeleteFunc(everyNode(), func(name string) bool { return !holds(s.roles(name)) })
}

func (s survey) members() []string { return s.holders(func(r roles) bool { return r.member }) }

// canSpare reports whether two members and a controller would be left without a node.
func (s survey) canSpare(name string) bool {
	its := s.roles(name)
	return (!its.member || len(s.members()) > 2) && (!its.controller || len(s.holders(func(r roles) bool { return r.controller })) > 1)
}

// membershipChange picks a node of the pool to join etcd or to leave it.
func (s survey) membershipChange(dice *rand.Rand) (string, roles) {
	name := pick(dice, slices.DeleteFunc(slices.Clone(pool), func(name string) bool { return !s.canSpare(name) }))
	its := s.roles(name)
	return name, roles{member: !its.member, worker: its.worker}
}
