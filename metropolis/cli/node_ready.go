package cli

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/kubernetes/drain"
	"metropolis.local/metropolis/internal/trust/identity"
)

// awaitSchedulable waits for the workers' Nodes to be Ready, and free of any cordon that a drain has left.
func (s *session) awaitSchedulable(ctx context.Context, workers outcomes) {
	waiting := slices.Collect(workers.pending())
	if len(waiting) == 0 {
		return
	}
	reasons := map[*outcome]error{}
	err := s.awaitKubernetes(ctx, "the workers to be Ready in Kubernetes", func(ctx context.Context, kube kubernetes.Interface) error {
		var options metav1.ListOptions
		if len(waiting) == 1 {
			options.FieldSelector = "metadata.name=" + waiting[0].name
		}
		list, err := kube.CoreV1().Nodes().List(ctx, options)
		if err != nil {
			clear(reasons)
			return err
		}
		registered := map[string]*corev1.Node{}
		for i, node := range list.Items {
			registered[node.Name] = &list.Items[i]
		}
		waiting = slices.DeleteFunc(waiting, func(o *outcome) bool {
			reasons[o] = s.schedulable(ctx, registered[o.name])
			return reasons[o] == nil
		})
		if len(waiting) > 0 {
			return notYetf("%s: %v", waiting[0].name, reasons[waiting[0]])
		}
		return nil
	})
	for _, o := range waiting {
		if o.err = err; reasons[o] != nil {
			o.err = fmt.Errorf("gave up waiting for %s to be Ready in Kubernetes: %w", o.name, reasons[o])
		}
	}
}

func (s *session) schedulable(ctx context.Context, node *corev1.Node) error {
	if node == nil {
		return client.NotYet("its kubelet has not registered")
	}
	if err := s.nodeReady(ctx, node); err != nil {
		return err
	}
	switch ours := metav1.HasAnnotation(node.ObjectMeta, identity.CordonAnnotation); {
	case ours && drain.IsReady(node):
		return client.NotYet("it is cordoned for an operation; see `metroctl operation list`")
	case !ours && node.Spec.Unschedulable:
		s.env.warnf("%s stays cordoned, since no operation cordoned it; see `metroctl kubectl uncordon %[1]s`", node.Name)
	}
	return nil
}
