package liveness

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
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"metropolis.local/metropolis/internal/control/curator/kubeclient"
	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/kubernetes/endpoints"
	"metropolis.local/metropolis/internal/kubernetes/informercache"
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

	suspectInterval = 5 * time.Second
	suspectsAtOnce  = 64
	probers         = 3
	// indirectTimeout is a probe's 2 s, and time to ask for it.
	indirectTimeout = 3 * time.Second
)

// A suspect is a worker that no curator has heard lately.
type suspect struct {
	*pb.Node
	silence time.Duration
}

// A sighting is what another node says of a suspect. Its life is unspecified if it did not answer.
type sighting struct {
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
func judge(all []sighting, many bool) verdict {
	says := func(life pb.Life) func(sighting) bool { return func(t sighting) bool { return t.life == life } }
	peers := slices.DeleteFunc(slices.Clone(all), func(t sighting) bool { return !t.worker || many && t.member })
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

// ProbeSuspects returns the leader's service that asks other nodes about silent workers. It takes a dead one's pods out
// of their Services, and keeps Kubernetes from giving up one that only the control plane has lost.
func (t *Tracker) ProbeSuspects(kubernetes *kubeclient.Dialer) supervisor.Service {
	return func(ctx context.Context) error { return t.probeSuspects(ctx, kubernetes) }
}

func (t *Tracker) probeSuspects(ctx context.Context, kubernetes *kubeclient.Dialer) error {
	supervisor.Healthy(ctx)
	began, asked := time.Now(), map[string]time.Time{}
	for tick := time.Tick(rpc.HeartbeatInterval / 4); ; {
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
		census := store.Read(t.store, func(r *store.Records) census { return t.takeCensus(r, began) })
		maps.DeleteFunc(asked, func(_ string, at time.Time) bool { return time.Since(at) >= suspectInterval })
		due := slices.DeleteFunc(slices.Clone(census.suspects), func(w suspect) bool { return !asked[w.GetId()].IsZero() })
		for _, w := range due {
			asked[w.GetId()] = time.Now()
		}
		if len(due) > 0 {
			supervisor.Note(ctx, t.probeRound(ctx, kubernetes, due, census))
		} else if len(census.suspects) == 0 {
			supervisor.Note(ctx, "")
		}
	}
}

// A census says who has been heard. Workers that have been silent beyond renewUntil are in no part of it.
type census struct {
	suspects []suspect
	heard    []*pb.Node
	workers  int
}

func (t *Tracker) takeCensus(r *store.Records, began time.Time) (taken census) {
	for id, node := range r.Nodes {
		silence := time.Since(began)
		_, age := t.HealthAndAge(id)
		if age != nil {
			silence = age.AsDuration()
		}
		switch {
		case r.Statuses[id].GetExternalAddress() == "" || silence > renewUntil:
			continue
		case silence >= suspectAfter && store.IsWorker(node):
			taken.suspects = append(taken.suspects, suspect{r.Describe(node), silence})
		case silence < suspectAfter && age != nil:
			taken.heard = append(taken.heard, node)
		}
		if store.IsWorker(node) {
			taken.workers++
		}
	}
	return taken
}

// probeRound returns what went wrong, if anything. The next one tries again.
func (t *Tracker) probeRound(ctx context.Context, kubernetes *kubeclient.Dialer, due []suspect, taken census) (trouble string) {
	many := len(taken.suspects) > max(1, taken.workers/3)
	link := kubernetes.Open(ctx)
	defer link.Close()
	var mu sync.Mutex // guards lost
	lost := sets.New[string]()
	var rounds errgroup.Group
	rounds.SetLimit(suspectsAtOnce)
	for _, w := range due {
		rounds.Go(func() error {
			switch v := judge(t.probeIndirectly(ctx, w, taken.heard), many); {
			case v == dead:
				mu.Lock()
				defer mu.Unlock()
				lost.Insert(w.GetName())
			case v == serving && w.silence >= renewAfter:
				return renewNodeLease(ctx, link, w.GetName())
			}
			return nil
		})
	}
	err := rounds.Wait()
	if len(lost) > 0 {
		err = errors.Join(err, removeDead(ctx, link, lost))
	}
	if err != nil {
		return "Kubernetes fails: " + err.Error()
	}
	return ""
}

// probeIndirectly prefers workers to other nodes, and among them those that do not share the members' view.
func (t *Tracker) probeIndirectly(ctx context.Context, w suspect, heard []*pb.Node) []sighting {
	chosen := slices.Clone(heard)
	rand.Shuffle(len(chosen), func(i, j int) { chosen[i], chosen[j] = chosen[j], chosen[i] })
	rank := func(node *pb.Node) int {
		switch {
		case !store.IsWorker(node):
			return 2
		case node.GetSeat() != nil:
			return 1
		}
		return 0
	}
	slices.SortStableFunc(chosen, func(a, b *pb.Node) int { return rank(a) - rank(b) })
	all := make([]sighting, min(probers, len(chosen)))
	request := &pb.ProbeNodeRequest{NodeId: w.GetId(), Address: w.GetStatus().GetExternalAddress()}
	var calls sync.WaitGroup
	for i, node := range chosen[:len(all)] {
		all[i] = sighting{worker: store.IsWorker(node), member: node.GetSeat() != nil}
		calls.Go(func() {
			// One that does not answer says nothing.
			_ = t.callNode(ctx, indirectTimeout, node.GetId(), func(ctx context.Context, prober pb.NodeManagementClient) error {
				answer, err := prober.ProbeNode(ctx, request)
				all[i].life = answer.GetLife()
				return err
			})
		})
	}
	calls.Wait()
	return all
}

func removeDead(ctx context.Context, link *kubeclient.Link, nodes sets.Set[string]) error {
	client, err := link.Client()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, kubeclient.Timeout)
	defer cancel()
	pods, err := endpoints.RemoveDead(ctx, client, nodes)
	if err == nil && pods > 0 {
		supervisor.Log(ctx).Warn("took the pods of dead workers out of their Services", zap.Strings("nodes", sets.List(nodes)), zap.Int("pods", pods))
	}
	return err
}

// renewNodeLease does so in the place of the node's kubelet.
func renewNodeLease(ctx context.Context, link *kubeclient.Link, node string) error {
	client, err := link.Client()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, kubeclient.Timeout)
	defer cancel()
	patch := fmt.Appendf(nil, `{"spec": {"renewTime": %q}}`, time.Now().UTC().Format(metav1.RFC3339Micro))
	if _, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{}); !informercache.WrittenOrOvertaken(err) {
		return err
	}
	return nil
}
