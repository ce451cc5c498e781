package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"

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
			results, err := s.selectNodes(ctx, args[:1])
			if err != nil {
				return err
			}
			for o := range results.pending() {
				request.Node = selector(o.node)
				reply, err := client.Call(ctx, s.api, s.api.UpdateNodeLabels, request)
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
