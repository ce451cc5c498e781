package curator

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"metropolis.local/metropolis/internal/kubernetes/endpoints"
	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// suspectAfter costs only a few probes if it is too short.
	suspectAfter = 2 * rpc.HeartbeatInterval
	// renewAfter is well within the 50 s after which Kubernetes gives a Node up, and renewUntil is when it may.
	renewAfter = 15 * time.Second
	renewUntil = 5 * time.Minute

	inquiryInterval = 5 * time.Second
	inquiriesAtOnce = 64
	witnesses       = 3
	// witnessTimeout is a probe's 2 s, and time to ask for it.
	witnessTimeout = 3 * time.Second
)

// A suspect is a worker that no curator has heard lately.
type suspect struct {
	*pb.Node
	silence time.Duration
}

// A testimony is what another node says of a suspect. Its life is unspecified if it did not answer.
type testimony struct {
	life           pb.Life
	worker, member bool
}

type verdict int

const (
	// undecided leaves the worker to Kubernetes.
	undecided verdict = iota
	dead
	serving
)

// judge errs towards life, since to take a live worker's pods out is an outage of its own. many says that
// so many workers are silent that the fault is likelier with the members.
func judge(all []testimony, many bool) verdict {
	says := func(life pb.Life) func(testimony) bool { return func(t testimony) bool { return t.life == life } }
	peers := slices.DeleteFunc(slices.Clone(all), func(t testimony) bool { return !t.worker || many && t.member })
	switch {
	case slices.ContainsFunc(all, says(pb.Life_LIFE_NODE)):
		return serving
	case slices.ContainsFunc(all, says(pb.Life_LIFE_KERNEL)):
		return undecided
	case len(peers) == 0:
		return serving
	case !many && slices.ContainsFunc(peers, says(pb.Life_LIFE_NOTHING)):
		return dead
	}
	return undecided
}

// inquire is the leader's service that asks other nodes about silent workers. It takes a dead one's pods out
// of their Services, and keeps Kubernetes from giving up one that only the control plane has lost.
func (s *server) inquire(ctx context.Context) error {
	supervisor.Healthy(ctx)
	began, asked := time.Now(), map[string]time.Time{}
	for tick := time.Tick(rpc.HeartbeatInterval / 4); ; {
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
		roll := read(s.store, func(r *records) roll { return s.takeRoll(r, began) })
		maps.DeleteFunc(asked, func(_ string, at time.Time) bool { return time.Since(at) >= inquiryInterval })
		due := slices.DeleteFunc(slices.Clone(roll.suspects), func(w suspect) bool { return !asked[w.GetId()].IsZero() })
		for _, w := range due {
			asked[w.GetId()] = time.Now()
		}
		if len(due) > 0 {
			supervisor.Note(ctx, s.holdInquiry(ctx, due, roll))
		} else if len(roll.suspects) == 0 {
			supervisor.Note(ctx, "")
		}
	}
}

// A roll says who has been heard. Workers that have been silent beyond renewUntil are in no part of it.
type roll struct {
	suspects []suspect
	heard    []*pb.Node
	workers  int
}

func isWorker(node *pb.Node) bool { return node.GetRoles().GetKubernetesWorker() != nil }

func (s *server) takeRoll(r *records, began time.Time) (taken roll) {
	for id, node := range r.nodes {
		silence := time.Since(began)
		_, age := s.heartbeats.health(id)
		if age != nil {
			silence = age.AsDuration()
		}
		switch {
		case r.statuses[id].GetExternalAddress() == "" || silence > renewUntil:
			continue
		case silence >= suspectAfter && isWorker(node):
			taken.suspects = append(taken.suspects, suspect{r.describe(node), silence})
		case silence < suspectAfter && age != nil:
			taken.heard = append(taken.heard, node)
		}
		if isWorker(node) {
			taken.workers++
		}
	}
	return taken
}

// holdInquiry returns what went wrong, if anything. The next one tries again.
func (s *server) holdInquiry(ctx context.Context, due []suspect, taken roll) (trouble string) {
	many := len(taken.suspects) > max(1, taken.workers/3)
	link := s.kubernetes(ctx)
	defer link.close()
	var mu sync.Mutex // guards lost
	lost := sets.New[string]()
	var inquiries errgroup.Group
	inquiries.SetLimit(inquiriesAtOnce)
	for _, w := range due {
		inquiries.Go(func() error {
			switch v := judge(s.hearWitnesses(ctx, w, taken.heard), many); {
			case v == dead:
				mu.Lock()
				defer mu.Unlock()
				lost.Insert(w.GetName())
			case v == serving && w.silence >= renewAfter:
				return link.renewNodeLease(ctx, w.GetName())
			}
			return nil
		})
	}
	err := inquiries.Wait()
	if len(lost) > 0 {
		err = errors.Join(err, link.removeDead(ctx, lost))
	}
	if err != nil {
		return "Kubernetes fails: " + err.Error()
	}
	return ""
}

// hearWitnesses prefers workers to other nodes, and among them those that do not share the members' view.
func (s *server) hearWitnesses(ctx context.Context, w suspect, heard []*pb.Node) []testimony {
	chosen := slices.Clone(heard)
	rand.Shuffle(len(chosen), func(i, j int) { chosen[i], chosen[j] = chosen[j], chosen[i] })
	rank := func(node *pb.Node) int {
		switch {
		case !isWorker(node):
			return 2
		case node.GetSeat() != nil:
			return 1
		}
		return 0
	}
	slices.SortStableFunc(chosen, func(a, b *pb.Node) int { return rank(a) - rank(b) })
	all := make([]testimony, min(witnesses, len(chosen)))
	request := &pb.ProbeNodeRequest{NodeId: w.GetId(), Address: w.GetStatus().GetExternalAddress()}
	var calls sync.WaitGroup
	for i, node := range chosen[:len(all)] {
		all[i] = testimony{worker: isWorker(node), member: node.GetSeat() != nil}
		address := read(s.store, func(r *records) string { return r.statuses[node.GetId()].GetExternalAddress() })
		calls.Go(func() {
			// One that does not answer says nothing.
			_ = s.callWithin(ctx, witnessTimeout, ports.On(address, ports.Management), node.GetId(), node.GetId(), func(ctx context.Context, conn *grpc.ClientConn) error {
				answer, err := pb.NewNodeManagementClient(conn).ProbeNode(ctx, request)
				all[i].life = answer.GetLife()
				return err
			})
		})
	}
	calls.Wait()
	return all
}

func (l *kubernetesLink) removeDead(ctx context.Context, nodes sets.Set[string]) error {
	client, err := l.client()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, apiserverTimeout)
	defer cancel()
	pods, err := endpoints.RemoveDead(ctx, client, nodes)
	if err == nil && pods > 0 {
		supervisor.Log(ctx).Warn("took the pods of dead workers out of their Services", zap.Strings("nodes", sets.List(nodes)), zap.Int("pods", pods))
	}
	return err
}

// renewNodeLease does so in the place of the node's kubelet.
func (l *kubernetesLink) renewNodeLease(ctx context.Context, node string) error {
	client, err := l.client()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, apiserverTimeout)
	defer cancel()
	patch := fmt.Appendf(nil, `{"spec": {"renewTime": %q}}`, time.Now().UTC().Format(metav1.RFC3339Micro))
	if _, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{}); !informercache.Settled(err) {
		return err
	}
	return nil
}
