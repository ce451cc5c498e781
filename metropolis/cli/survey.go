package cli

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/cli/internal/health"
	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// surveyWidth bounds how many nodes a survey talks to at once.
	surveyWidth = 256
	// recordsTimeout outlasts an election. vitalsTimeout outlasts the longest that a node takes to answer.
	recordsTimeout = 8 * time.Second
	vitalsTimeout  = 15 * time.Second
)

// survey asks the curators and every node what health is judged from. Whatever is silent is part of
// the result. It fails only if the cluster refuses the user, or the user interrupts.
func (s *session) survey(ctx context.Context) (*health.Survey, error) {
	// A silent curator must not delay the nodes, which may be about to recover from what silenced it.
	var records []*pb.Node
	var noCurator error
	var asking sync.WaitGroup
	survey := &health.Survey{Nodes: s.rememberedNodes()}
	asking.Go(func() {
		ctx, cancel := context.WithTimeout(ctx, recordsTimeout)
		defer cancel()
		records, noCurator = s.nodes(ctx)
	})
	s.askVitals(ctx, survey.Nodes)
	asking.Wait()

	switch {
	case noCurator == nil:
		survey.Nodes = onRecord(records, survey.Nodes)
	case !transient(noCurator):
		return nil, noCurator
	default:
		survey.NoCurator = explain(cmp.Or(errors.Unwrap(noCurator), noCurator))
		survey.Nodes = withMembers(survey.Members(), survey.Nodes)
	}
	s.askVitals(ctx, survey.Nodes)
	slices.SortFunc(survey.Nodes, func(a, b *health.Node) int { return cmp.Compare(a.Name, b.Name) })
	if survey.ExpectsKubernetes() {
		asking.Go(func() { survey.Kubernetes = s.askKubernetes(ctx, survey.Nodes) })
	}
	s.probePodNetwork(ctx, survey)
	asking.Wait()
	if errors.Is(ctx.Err(), context.Canceled) {
		return nil, errors.New("interrupted while asking the nodes")
	}
	return survey, nil
}

// rememberedNodes lists the members first, so that they are asked even if time runs out. A context
// that has never listed the nodes has only its endpoints.
func (s *session) rememberedNodes() []*health.Node {
	memory := s.remembered()
	var members, others []*health.Node
	for _, n := range memory.Nodes {
		node := &health.Node{ID: n.ID, Name: n.Name, Address: n.Address}
		if slices.Contains(memory.Endpoints, n.Address) {
			members = append(members, node)
		} else if n.Address != "" {
			others = append(others, node)
		}
	}
	if len(memory.Nodes) == 0 {
		for _, address := range slices.DeleteFunc(slices.Clone(memory.Endpoints), func(e string) bool { return !isIP(e) }) {
			members = append(members, &health.Node{Name: address, Address: address})
		}
	}
	return append(members, others...)
}

// onRecord returns the nodes that have been let in, with what was learned of them at their present address.
func onRecord(records []*pb.Node, asked []*health.Node) (nodes []*health.Node) {
	byID := map[string]*health.Node{}
	for _, n := range asked {
		byID[n.ID] = n
	}
	for _, record := range records {
		if record.GetState() == pb.NodeState_NODE_STATE_NEW {
			continue
		}
		n, address := byID[record.GetId()], record.GetStatus().GetExternalAddress()
		if n == nil || n.Address != address {
			n = &health.Node{ID: record.GetId(), Address: address}
		}
		n.Name, n.Record = record.GetName(), record
		nodes = append(nodes, n)
	}
	return nodes
}

// withMembers adds the members that joined or moved since the context last heard from a curator.
func withMembers(members []*pb.Backend, nodes []*health.Node) []*health.Node {
	for _, m := range members {
		member := &health.Node{ID: m.GetNodeId(), Name: cmp.Or(m.GetName(), m.GetNodeId()), Address: m.GetAddress()}
		i := slices.IndexFunc(nodes, func(n *health.Node) bool { return n.ID == member.ID || n.ID == "" && n.Address == member.Address })
		switch {
		case i < 0:
			nodes = append(nodes, member)
		case nodes[i].Reply == nil && nodes[i].Address != member.Address:
			nodes[i] = member
		default:
			nodes[i].ID, nodes[i].Name = member.ID, member.Name
		}
	}
	return nodes
}

// askVitals asks the nodes that have not been asked.
func (s *session) askVitals(ctx context.Context, nodes []*health.Node) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *health.Node) bool { return !n.Asked.IsZero() })
	s.env.progressf("Asking %d nodes", len(nodes))
	inParallel(nodes, surveyWidth, func(n *health.Node) {
		if expired(ctx) {
			return
		}
		n.Asked = time.Now()
		err := s.ask(ctx, locationOf(n), vitalsTimeout, func(ctx context.Context, node *client.Node) (err error) {
			n.Reply, err = node.GetVitals(ctx, &pb.GetVitalsRequest{})
			n.Answered = time.Now()
			return err
		})
		if self := n.Reply.GetStatus().GetNode(); n.ID == "" && self != nil {
			n.ID, n.Name = self.GetId(), cmp.Or(self.GetName(), n.Name)
		}
		if err != nil && !expired(ctx) {
			n.Silence = explainCall(err)
		}
	})
}

func (s *session) probePodNetwork(ctx context.Context, survey *health.Survey) {
	plan := survey.PlanProbes()
	s.env.progressf("Probing the pod network from %d nodes", len(plan))
	inParallel(slices.Collect(maps.Keys(plan)), surveyWidth, func(n *health.Node) {
		request := &pb.ProbePodNetworkRequest{}
		for _, other := range plan[n] {
			request.PodCidrs = append(request.PodCidrs, other.PodCIDR())
		}
		err := s.ask(ctx, locationOf(n), vitalsTimeout, func(ctx context.Context, node *client.Node) error {
			reply, err := node.ProbePodNetwork(ctx, request)
			n.Reaches = map[string]pb.Reach{}
			for i, reach := range reply.GetReaches()[:min(len(reply.GetReaches()), len(plan[n]))] {
				n.Reaches[plan[n][i].ID] = reach
			}
			return err
		})
		if err != nil && expired(ctx) {
			n.Reaches = nil
		} else if err != nil {
			n.ProbeError = explainCall(err)
		}
	})
}

func (s *session) askKubernetes(ctx context.Context, nodes []*health.Node) health.Kubernetes {
	ctx, cancel := context.WithTimeout(ctx, vitalsTimeout)
	defer cancel()
	registered, err := s.listKubernetesNodes(ctx)
	if err != nil {
		return health.Kubernetes{Silence: explain(err)}
	}
	notReady := map[string]string{}
	for _, n := range nodes {
		notReady[n.Name] = "its kubelet has not registered"
	}
	for _, node := range registered {
		if err := s.nodeReady(ctx, &node); err != nil {
			notReady[node.Name] = err.Error()
		} else {
			delete(notReady, node.Name)
		}
	}
	return health.Kubernetes{NotReady: notReady}
}

func (s *session) listKubernetesNodes(ctx context.Context) ([]corev1.Node, error) {
	config, err := s.findAPIServer(ctx)
	if err != nil {
		return nil, err
	}
	kube, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	list, err := kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{ResourceVersion: "0"})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func locationOf(n *health.Node) contexts.Node { return contexts.Node{ID: n.ID, Address: n.Address} }
