package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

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
			return s.changeNode(ctx, args[0], noWait, nodeChange{
				what: "labels", done: "is labelled",
				store: func(ctx context.Context, node *pb.NodeSelector) (*pb.Node, error) {
					request.Node = node
					reply, err := client.Call(ctx, s.api, s.api.UpdateNodeLabels, request)
					return reply.GetNode(), err
				},
				shown: func(_ context.Context, before, _ *pb.Node, object *corev1.Node) error {
					return showsLabels(object, before, request)
				},
			})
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
			return nil, fmt.Errorf("%q is not a label change: write KEY=VALUE to set one, or KEY- to remove one", arg)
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

func showsLabels(object *corev1.Node, before *pb.Node, change *pb.UpdateNodeLabelsRequest) error {
	for key, want := range change.GetSet() {
		if got, ok := object.Labels[key]; !ok || got != want {
			return notYetf("the Node lacks %s=%s", key, want)
		}
	}
	for _, key := range change.GetRemove() {
		// The cluster removes only those labels that it set.
		_, ours := before.GetLabels()[key]
		if _, remains := object.Labels[key]; ours && remains {
			return notYetf("the Node still has %s", key)
		}
	}
	return nil
}
