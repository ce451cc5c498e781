package cli

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	pb "metropolis.local/proto/metropolis/v1"
)

// A nodeChange is one to a node's record that the controllers copy to its Kubernetes Node.
type nodeChange struct {
	// what names the things that change, and done ends the sentence that reports success.
	what, done string
	// store makes the change, and returns the new record.
	store func(context.Context, *pb.NodeSelector) (*pb.Node, error)
	// shown returns NotYet while the Node lacks the change.
	shown func(ctx context.Context, before, after *pb.Node, object *corev1.Node) error
}

// changeNode waits for a change to reach a live worker's Node, if a controller exists to carry it.
func (s *session) changeNode(ctx context.Context, name string, noWait bool, change nodeChange) error {
	results, err := s.selectNodes(ctx, []string{name})
	if err != nil {
		return err
	}
	for o := range results.pending() {
		before := o.node
		o.node, o.err = change.store(ctx, selector(before))
		if o.err != nil || noWait || !holds(before, kubernetesWorker) || dead(before) {
			continue
		}
		err := s.awaitKubernetes(ctx, "the "+change.what+" to reach Kubernetes", func(ctx context.Context, kube kubernetes.Interface) error {
			object, err := kubernetesNode(ctx, kube, before.GetName())
			if err != nil {
				return err
			}
			return change.shown(ctx, before, o.node, object)
		})
		if !errors.Is(err, errNoController) {
			o.err = err
		}
	}
	return s.env.report(results, change.done)
}
