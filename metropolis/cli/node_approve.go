package cli

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func newApproveCommand(env *environment) *cobra.Command {
	var all, noWait bool
	cmd := &cobra.Command{
		Use:               "approve [NODE... | --all]",
		Short:             "Let new nodes into the cluster, or with no argument, list those waiting",
		ValidArgsFunction: env.completeNodes,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case all && len(args) > 0:
				return errors.New("name nodes or give --all, but not both")
			case !all && len(args) == 0:
				return env.withSession(queryTimeout, listWaiting)(cmd, args)
			}
			return env.withSession(changeTimeout, func(ctx context.Context, s *session, names []string) error {
				return s.approve(ctx, names, noWait)
			})(cmd, args)
		},
	}
	cmd.Flags().BoolVar(&all, "all", false, "approve every node that waits")
	addNoWaitFlag(cmd, &noWait)
	return cmd
}

func (s *session) waitingNodes(ctx context.Context) ([]*pb.Node, error) {
	nodes, err := s.api.AllNodes(ctx)
	nodes = slices.DeleteFunc(nodes, func(n *pb.Node) bool { return n.GetState() != pb.NodeState_NODE_STATE_NEW })
	if err == nil && len(nodes) == 0 {
		s.env.notef("No node is waiting for approval.")
	}
	return nodes, err
}

func listWaiting(ctx context.Context, s *session, _ []string) error {
	nodes, err := s.waitingNodes(ctx)
	if err != nil {
		return err
	}
	columns, err := parseColumns("node id,name,state,address,version")
	if err != nil {
		return err
	}
	return s.env.showNodes(nodes, columns)
}

// approve lets in the named nodes, or if there are none, all that wait.
func (s *session) approve(ctx context.Context, names []string, noWait bool) error {
	if len(names) == 0 {
		waiting, err := s.waitingNodes(ctx)
		if err != nil {
			return err
		}
		for _, node := range waiting {
			names = append(names, node.GetId())
		}
	}
	results, err := s.selectNodes(ctx, names)
	if err != nil {
		return err
	}
	for o := range results.pending() {
		reply, err := client.Call(ctx, s.api, s.api.ApproveNode, &pb.ApproveNodeRequest{Node: selector(o.node)})
		o.node, o.err = reply.GetNode(), err
	}
	if noWait {
		return s.env.report(results, "is approved")
	}
	for o := range results.pending() {
		outcomes{o}.record(s.api.AwaitNodes(ctx, outcomes{o}.nodes(), "to join", func(node *pb.Node) error {
			switch {
			case node.GetState() != pb.NodeState_NODE_STATE_UP:
				return client.NotYet("it has not fetched its certificate")
			case node.GetHealth() != pb.Health_HEALTH_HEALTHY:
				return client.NotYet("it sends no heartbeat")
			}
			return nil
		}))
	}
	return s.env.report(results, "is approved and up")
}
