package cli

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/kubernetes/taints"
	pb "metropolis.local/proto/metropolis/v1"
)

func newTaintCommand(env *environment) *cobra.Command {
	var noWait bool
	request := &pb.UpdateNodeTaintsRequest{}
	cmd := &cobra.Command{
		Use:   "taint NODE KEY=VALUE:EFFECT... KEY-...",
		Short: "Set and remove the taints that the cluster keeps on a node's Kubernetes Node",
		Long: "EFFECT is NoSchedule, PreferNoSchedule or NoExecute. KEY- removes a key with all its effects, and KEY:EFFECT- with one.\n" +
			"Unlike kubectl's, these return with the worker role, and are there before any pod is.",
		Args:              arguments(2, unlimited),
		ValidArgsFunction: byPosition(env.completeNodes, nil),
		PreRunE: func(_ *cobra.Command, args []string) error {
			for _, arg := range args[1:] {
				if key, removes := strings.CutSuffix(arg, "-"); removes {
					request.Remove = append(request.Remove, key)
				} else {
					request.Set = append(request.Set, arg)
				}
			}
			_, err := taints.Edit(nil, request.GetSet(), request.GetRemove())
			return err
		},
		RunE: env.withSession(changeTimeout, func(ctx context.Context, s *session, args []string) error {
			results, err := s.selectNodes(ctx, args[:1])
			if err != nil {
				return err
			}
			for o := range results.pending() {
				request.Node = selector(o.node)
				reply, err := client.Call(ctx, s.api, s.api.UpdateNodeTaints, request)
				if err == nil && !noWait && holds(o.node, kubernetesWorker) && !dead(o.node) {
					err = s.awaitTaints(ctx, reply.GetNode())
				}
				o.node, o.err = reply.GetNode(), err
			}
			return env.report(results, "has its taints")
		}),
	}
	addNoWaitFlag(cmd, &noWait)
	return cmd
}

// awaitTaints waits for a worker's Node to have the taints of its record, if a controller exists to carry them.
func (s *session) awaitTaints(ctx context.Context, node *pb.Node) error {
	err := s.awaitKubernetes(ctx, "the taints to reach Kubernetes", func(ctx context.Context, kube kubernetes.Interface) error {
		object, err := kubernetesNode(ctx, kube, node.GetName())
		if err != nil {
			return err
		}
		got := object.Annotations[taints.Annotation]
		if got == taints.Annotate(node.GetTaints()) {
			return nil
		}
		// Someone else may have changed them since.
		nodes, err := s.api.Nodes(ctx, "")
		if err != nil {
			return err
		}
		node = cmp.Or(nodeByID(nodes, node.GetId()), node)
		return notYetf("the Node has %q", got)
	})
	if errors.Is(err, errNoController) {
		return nil
	}
	return err
}
