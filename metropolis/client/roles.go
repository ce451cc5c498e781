package client

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"metropolis.local/metropolis/client/verdict"
	pb "metropolis.local/proto/metropolis/v1"
)

const consensusMember = "ConsensusMember"

type role struct {
	name, path string
	in         func(*pb.Roles) bool
}

func each(roles *pb.Roles) []role {
	return slices.DeleteFunc([]role{
		{consensusMember, "roleserver.consensus", func(r *pb.Roles) bool { return r.GetConsensusMember() != nil }},
		{"KubernetesController", "roleserver.controller", func(r *pb.Roles) bool { return r.GetKubernetesController() != nil }},
		{"KubernetesWorker", "roleserver.worker", func(r *pb.Roles) bool { return r.GetKubernetesWorker() != nil }},
	}, func(r role) bool { return !r.in(roles) })
}

// AwaitRoles waits until the nodes have these roles and run them. It gives up on a node as soon as a
// role's service keeps crashing there, and names the cause.
func (c *Client) AwaitRoles(ctx context.Context, nodes []*pb.Node, roles *pb.Roles) []Awaited {
	return c.awaitEach(ctx, nodes, "to run", roles, func(node *pb.Node, r role) error {
		switch {
		case !r.in(node.GetRoles()):
			return NotYet("it does not hold " + r.name)
		case isDead(node):
			return NotYet("it sends no heartbeat")
		case r.name == consensusMember && node.GetSeat() == nil:
			return NotYet("it has not been added to etcd")
		case r.name == consensusMember && node.GetSeat().GetLearner():
			return NotYet("its etcd has not caught up" + seeTree(node))
		case r.in(node.GetStatus().GetRunning()):
			return nil
		case r.in(node.GetStatus().GetFailing()):
			return c.whyFailing(ctx, node, r)
		}
		return NotYet(r.name + " is starting" + seeTree(node))
	})
}

// AwaitRolesGone waits until the nodes have none of these roles and, unless they are dead, have stopped them.
func (c *Client) AwaitRolesGone(ctx context.Context, nodes []*pb.Node, roles *pb.Roles) []Awaited {
	return c.awaitEach(ctx, nodes, "to give up", roles, func(node *pb.Node, r role) error {
		switch {
		case r.in(node.GetRoles()):
			return NotYet("it still holds " + r.name)
		case r.name == consensusMember && node.GetSeat() != nil:
			return NotYet("it is still a member of etcd; see `metroctl cluster status`")
		case r.in(node.GetStatus().GetRunning()) && !isDead(node):
			return NotYet(r.name + " is stopping" + seeTree(node))
		}
		return nil
	})
}

func (c *Client) awaitEach(ctx context.Context, nodes []*pb.Node, verb string, roles *pb.Roles, check func(*pb.Node, role) error) []Awaited {
	var names []string
	for _, r := range each(roles) {
		names = append(names, r.name)
	}
	return c.AwaitNodes(ctx, nodes, verb+" "+strings.Join(names, ","), func(node *pb.Node) error {
		for _, r := range each(roles) {
			if err := check(node, r); err != nil {
				return err
			}
		}
		return nil
	})
}

// whyFailing watches a role's services for as long as one of them is down in a crash loop. It returns
// NotYet if that ends, and otherwise the cause.
func (c *Client) whyFailing(ctx context.Context, node *pb.Node, r role) error {
	reason := error(NotYet(r.name + " is failing" + seeTree(node)))
	// The reason is the result, however the wait ends.
	_ = Await(ctx, node.GetName()+" to run "+r.name, func(ctx context.Context) error {
		var reply *pb.GetVitalsResponse
		if c.Ask(ctx, Locate(node)[0], attemptTimeout, func(ctx context.Context, n *Node) (err error) {
			reply, err = n.GetVitals(ctx, &pb.GetVitalsRequest{})
			return err
		}) != nil {
			return nil
		}
		down := verdict.Of(reply.GetServices(), reply.GetVitals().GetAnswered().AsTime()).Within(r.path).Down()
		looping := down.Where(func(s verdict.Service) bool { return s.Condition == verdict.CrashLooping })
		if why := looping.Failure(0); why != "" {
			reason = fmt.Errorf("it has the role %s, but %s; see `metroctl node logs %s %s`", r.name, why, node.GetName(), looping.Culprit().Path)
		} else if len(down) > 0 {
			reason = NotYet(down.Culprit().Describe())
		}
		if len(looping) == 0 {
			return nil
		}
		return reason
	})
	return reason
}

func isDead(node *pb.Node) bool { return node.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT }

func seeTree(node *pb.Node) string { return "; see `metroctl debug tree " + node.GetName() + "`" }
