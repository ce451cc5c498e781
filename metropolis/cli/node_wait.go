package cli

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/drain"
	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

// awaitNodes waits, on one watch, until check accepts the record of each node that has not failed. It
// leaves each node's latest record and any error in its outcome, and returns all the cluster's nodes.
func (s *session) awaitNodes(ctx context.Context, all outcomes, what func(*pb.Node) string, check func(*pb.Node) error) (nodes []*pb.Node) {
	defer s.env.clearProgress()
	waiting := slices.Collect(all.pending())
	if len(waiting) == 0 {
		return nil
	}
	for _, o := range waiting {
		o.err = notYet("the cluster has not answered")
	}
	for latest, err := range s.api.FollowNodes(ctx) {
		if expired(ctx) {
			break
		}
		if err == nil {
			nodes = latest
			s.rememberNodes(nodes)
		} else if status.Code(err) == codes.Unavailable && len(s.env.endpoints) == 0 {
			s.askNodesForCurators(ctx)
		}
		byID := map[string]*pb.Node{}
		for _, node := range nodes {
			byID[node.GetId()] = node
		}
		waiting = slices.DeleteFunc(waiting, func(o *outcome) bool {
			switch node := byID[o.node.GetId()]; {
			case err != nil:
				o.err = err
			case node == nil:
				o.err = errDeletedNode
			default:
				o.node, o.err = node, check(node)
			}
			return !transient(o.err)
		})
		if len(waiting) == 0 {
			break
		}
		s.env.progressf("Waiting for %s: %s", what(waiting[0].node), explain(waiting[0].err))
	}
	for _, o := range waiting {
		o.err = gaveUp(ctx, what(o.node), o.err)
	}
	return nodes
}

// awaitNode is awaitNodes for one node, and returns its record too.
func (s *session) awaitNode(ctx context.Context, what string, node *pb.Node, check func(*pb.Node) error) (*pb.Node, []*pb.Node, error) {
	o := &outcome{name: node.GetName(), node: node}
	nodes := s.awaitNodes(ctx, outcomes{o}, func(*pb.Node) string { return what }, check)
	return o.node, nodes, o.err
}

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
			o.err = gaveUp(ctx, o.name+" to be Ready in Kubernetes", reasons[o])
		}
	}
}

func (s *session) schedulable(ctx context.Context, node *corev1.Node) error {
	if node == nil {
		return notYet("its kubelet has not registered")
	}
	if err := s.nodeReady(ctx, node); err != nil {
		return err
	}
	switch ours := metav1.HasAnnotation(node.ObjectMeta, identity.CordonAnnotation); {
	case ours && drain.IsReady(node):
		return notYet("it is cordoned for an operation; see `metroctl operation list`")
	case !ours && node.Spec.Unschedulable:
		s.env.warnf("%s stays cordoned, since no operation cordoned it; see `metroctl kubectl uncordon %[1]s`", node.Name)
	}
	return nil
}
