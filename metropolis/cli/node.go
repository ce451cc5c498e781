package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"

	pb "metropolis.local/proto/metropolis/v1"
)

func newNodeCommand(env *environment) *cobra.Command {
	return group("node", "Inspect and change nodes",
		newNodeTableCommand(env, "list", "List nodes", "name,state,address,health,roles"),
		newNodeTableCommand(env, "describe", "List nodes in detail", "node id,name,state,address,health,roles,version,heartbeat"),
		group("add", "Give nodes roles", newRoleCommand(env, false)),
		group("remove", "Take roles from nodes", newRoleCommand(env, true)),
		newApproveCommand(env),
		newLabelCommand(env),
		newDeleteCommand(env),
		newLogsCommand(env),
		newNodeConfigCommand(env),
		newRebootCommand(env),
		newPowerOffCommand(env),
		newResetCommand(env),
		newRollbackCommand(env),
	)
}

func addNoWaitFlag(cmd *cobra.Command, noWait *bool) {
	cmd.Flags().BoolVar(noWait, "no-wait", false, "return once the cluster has stored the change")
}

func addForceFlag(cmd *cobra.Command, force *bool) {
	cmd.Flags().BoolVar(force, "force", false, "go ahead even if a worker's pods cannot be evicted")
}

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
	nodes, err := s.nodes(ctx)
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
		reply, err := call(ctx, s, s.api.ApproveNode, &pb.ApproveNodeRequest{Node: selector(o.node)})
		o.node, o.err = reply.GetNode(), err
	}
	if noWait {
		return s.env.report(results, "is approved")
	}
	for o := range results.pending() {
		o.node, _, o.err = s.awaitNode(ctx, o.name+" to join", o.node, func(node *pb.Node) error {
			switch {
			case node.GetState() != pb.NodeState_NODE_STATE_UP:
				return notYet("it has not fetched its certificate")
			case node.GetHealth() != pb.Health_HEALTH_HEALTHY:
				return notYet("it sends no heartbeat")
			}
			return nil
		})
	}
	return s.env.report(results, "is approved and up")
}

func newLabelCommand(env *environment) *cobra.Command {
	var noWait bool
	var request *pb.UpdateNodeLabelsRequest
	cmd := &cobra.Command{
		Use:               "label NODE KEY=VALUE... KEY-...",
		Short:             "Set and remove the labels of a node, and of its Kubernetes Node",
		Args:              arguments(2, unlimited),
		ValidArgsFunction: byPosition(env.completeNodes, nil),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			request, err = parseLabels(args[1:])
			return err
		},
		RunE: env.withSession(changeTimeout, func(ctx context.Context, s *session, args []string) error {
			results, err := s.selectNodes(ctx, args[:1])
			if err != nil {
				return err
			}
			for o := range results.pending() {
				request.Node = selector(o.node)
				reply, err := call(ctx, s, s.api.UpdateNodeLabels, request)
				if err == nil && !noWait && holds(o.node, kubernetesWorker) && !dead(o.node) {
					err = s.awaitLabels(ctx, o.node, request)
				}
				o.node, o.err = reply.GetNode(), err
			}
			return env.report(results, "is labelled")
		}),
	}
	addNoWaitFlag(cmd, &noWait)
	return cmd
}

func parseLabels(args []string) (*pb.UpdateNodeLabelsRequest, error) {
	request := &pb.UpdateNodeLabelsRequest{Set: map[string]string{}}
	seen := map[string]bool{}
	for _, arg := range args {
		key, value, sets := strings.Cut(arg, "=")
		removes := false
		if !sets {
			key, removes = strings.CutSuffix(arg, "-")
		}
		switch {
		case key == "" || (!sets && !removes):
			return nil, fmt.Errorf("%q is no label change: write KEY=VALUE to set one, or KEY- to remove one", arg)
		case seen[key]:
			return nil, fmt.Errorf("the label %q is named twice", key)
		case sets:
			request.Set[key] = value
		default:
			request.Remove = append(request.Remove, key)
		}
		seen[key] = true
	}
	return request, nil
}

// awaitLabels waits for a change to reach a worker's Node, if a controller exists to carry it.
func (s *session) awaitLabels(ctx context.Context, node *pb.Node, change *pb.UpdateNodeLabelsRequest) error {
	err := s.awaitKubernetes(ctx, "the labels to reach Kubernetes", func(ctx context.Context, kube kubernetes.Interface) error {
		object, err := kubernetesNode(ctx, kube, node.GetName())
		if err != nil {
			return err
		}
		for key, want := range change.GetSet() {
			if got, ok := object.Labels[key]; !ok || got != want {
				return notYetf("the Node lacks %s=%s", key, want)
			}
		}
		for _, key := range change.GetRemove() {
			// The cluster removes only those labels that it set.
			_, ours := node.GetLabels()[key]
			if _, remains := object.Labels[key]; ours && remains {
				return notYetf("the Node still has %s", key)
			}
		}
		return nil
	})
	if errors.Is(err, errNoController) {
		return nil
	}
	return err
}
