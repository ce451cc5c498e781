package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	pb "metropolis.local/proto/metropolis/v1"
)

// roleChange adds roles to nodes or removes them.
type roleChange struct {
	roles  roleSet
	remove bool
	// force takes the worker role even if the node's pods cannot be evicted.
	force bool
	// noWait returns once the cluster has stored the change.
	noWait bool
}

func newRoleCommand(env *environment, remove bool) *cobra.Command {
	change := roleChange{remove: remove}
	cmd := &cobra.Command{
		Use:   "role ROLE[,ROLE] NODE...",
		Short: "Give nodes roles, and wait until they run",
		Long:  "ROLE is ConsensusMember (cm), KubernetesController (kc) or KubernetesWorker (kw).\nA list of roles is applied atomically.",
		Args:  arguments(2, unlimited),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			change.roles, err = parseRoles(args[0])
			return err
		},
		RunE: env.withSession(0, func(ctx context.Context, s *session, args []string) error {
			if remove && change.roles.has(kubernetesWorker) {
				if err := s.confirmStranding(ctx, args[1:]); err != nil {
					return err
				}
			}
			ctx, cancel := env.limit(ctx, changeTimeout)
			defer cancel()
			result := "runs"
			switch {
			case change.noWait && remove:
				result = "will stop"
			case change.noWait:
				result = "will run"
			case remove:
				result = "no longer has"
			}
			outcomes, err := s.changeRoles(ctx, change, args[1:])
			if err != nil {
				return err
			}
			if change.roles.has(consensusMember) && len(outcomes.failures()) < len(outcomes) {
				s.warnOfEvenMembers(ctx)
			}
			return env.report(outcomes, result+" "+change.roles.String())
		}),
		ValidArgsFunction: byPosition(completeRoles, env.completeNodes),
	}
	addNoWaitFlag(cmd, &change.noWait)
	if remove {
		cmd.Short = "Take roles from nodes, draining workers first"
		addForceFlag(cmd, &change.force)
	}
	return cmd
}

// confirmStranding asks before workers that have volumes lose their role.
func (s *session) confirmStranding(ctx context.Context, names []string) error {
	checking, cancel := s.env.limit(ctx, changeTimeout)
	defer cancel()
	selected, err := s.selectNodes(checking, names)
	if err != nil {
		return err
	}
	if volumes := s.volumesAtStake(checking, holders(selected.nodes(), kubernetesWorker)...); volumes != "" {
		return s.env.confirm(ctx, "Volumes keep their data, but no pod can use them until their node is a worker again."+volumes)
	}
	return nil
}

func (s *session) changeRoles(ctx context.Context, change roleChange, names []string) (outcomes, error) {
	results, err := s.selectNodes(ctx, names)
	if err != nil {
		return nil, err
	}
	// Nodes start roles side by side, but give them up in turn: each removal must be judged by
	// the quorum and the disruption budgets that the last one left.
	for o := range results.pending() {
		if o.node, o.err = s.storeRoles(ctx, change, o.node); change.remove {
			s.awaitRoles(ctx, change, outcomes{o})
		}
	}
	if !change.remove {
		s.awaitRoles(ctx, change, results)
	}
	return results, nil
}

func (s *session) awaitRoles(ctx context.Context, change roleChange, changed outcomes) {
	if change.noWait {
		return
	}
	verb := "run"
	if change.remove {
		verb = "give up"
	}
	nodes := s.awaitNodes(ctx, changed, func(node *pb.Node) string { return fmt.Sprintf("%s to %s %s", node.GetName(), verb, change.roles) }, change.reached)
	if !change.remove && change.roles.has(kubernetesWorker) && len(holders(nodes, kubernetesController)) > 0 {
		s.awaitSchedulable(ctx, changed)
	}
}

func (s *session) storeRoles(ctx context.Context, change roleChange, node *pb.Node) (*pb.Node, error) {
	desired := func(r role) *bool {
		if !change.roles.has(r) {
			return nil
		}
		return new(!change.remove)
	}
	request := &pb.UpdateNodeRolesRequest{
		Node:                 selector(node),
		ConsensusMember:      desired(consensusMember),
		KubernetesController: desired(kubernetesController),
		KubernetesWorker:     desired(kubernetesWorker),
	}
	removal := s.newFollower()
	if change.remove && change.roles.has(kubernetesWorker) {
		request.Drain, request.DryRun = drainMode(change.force), true
		preview, err := call(ctx, s, s.api.UpdateNodeRoles, request)
		if err == nil && preview.GetOperation() == nil {
			err = s.checkCanDrain(ctx, node, change.force)
		}
		if err != nil {
			return nil, err
		}
		removal.see(preview.GetOperation())
		request.DryRun = false
	}
	reply, err := call(ctx, s, s.api.UpdateNodeRoles, request)
	if err != nil {
		return nil, err
	}
	return reply.GetNode(), removal.awaitRemoval(ctx, reply.GetOperation())
}

// reached returns nil if the node shows the change's result, and otherwise what is missing.
func (c roleChange) reached(node *pb.Node) error {
	running := rolesOf(node.GetStatus().GetRunning())
	for _, r := range c.roles {
		var err error
		if c.remove {
			err = roleGone(node, r, running.has(r))
		} else {
			err = roleRuns(node, r, running.has(r))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func roleRuns(node *pb.Node, r role, running bool) error {
	switch {
	case !holds(node, r):
		return notYetf("it does not hold %s", r)
	case dead(node):
		return notYet("it sends no heartbeat")
	case r == consensusMember && node.GetSeat() == nil:
		return notYet("it has not been added to etcd")
	case r == consensusMember && node.GetSeat().GetLearner():
		return notYetf("its etcd has not caught up; see `metroctl debug tree %s`", node.GetName())
	case !running:
		return notYetf("%s is starting; see `metroctl debug tree %s`", r, node.GetName())
	}
	return nil
}

func roleGone(node *pb.Node, r role, running bool) error {
	switch {
	case holds(node, r):
		return notYetf("it still holds %s", r)
	case r == consensusMember && node.GetSeat() != nil:
		return notYet("it is still a member of etcd; see `metroctl cluster status`")
	case running && !dead(node):
		return notYetf("%s is stopping; see `metroctl debug tree %s`", r, node.GetName())
	}
	return nil
}

func (s *session) warnOfEvenMembers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, glanceTimeout)
	defer cancel()
	nodes, _ := s.nodes(ctx) // The change stands, with or without this advice.
	if n := len(holders(nodes, consensusMember)); n > 0 && n%2 == 0 {
		s.env.warnf("%d consensus members survive no more failures than %d would; an odd number is better", n, n-1)
	}
}
