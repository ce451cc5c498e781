package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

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
			return s.changeNode(ctx, args[0], noWait, nodeChange{
				what: "taints", done: "has its taints",
				store: func(ctx context.Context, node *pb.NodeSelector) (*pb.Node, error) {
					request.Node = node
					reply, err := client.Call(ctx, s.api, s.api.UpdateNodeTaints, request)
					return reply.GetNode(), err
				},
				shown: s.showsTaints,
			})
		}),
	}
	addNoWaitFlag(cmd, &noWait)
	return cmd
}

func (s *session) showsTaints(ctx context.Context, _, after *pb.Node, object *corev1.Node) error {
	got := object.Annotations[taints.Annotation]
	if got == taints.Annotate(after.GetTaints()) {
		return nil
	}
	// Someone else may have changed them since.
	nodes, err := s.api.Nodes(ctx, "")
	if now := nodeByID(nodes, after.GetId()); err != nil || now != nil && got == taints.Annotate(now.GetTaints()) {
		return err
	}
	return notYetf("the Node has %q", got)
}
