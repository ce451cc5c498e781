// Package serving breaks a cluster under its users' requests, and checks that each fault keeps to its budget.
//
//	node-1           the control plane
//	node-2           a client pod
//	node-3, node-4   a web pod each, behind three LoadBalancer Services; on node-3 also a pod with a volume
//
// Faults come one at a time, in an order that follows from the seed. After each the cluster must settle.
package serving

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/runner"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

var (
	seed   = flag.Uint64("seed", 1, "decides the faults")
	faults = flag.Int("faults", 30, "how many to inject")
	only   = flag.String("only", "", "use only the faults whose names match this `regexp`")
	victim = flag.String("victim", "", "harm only this `worker`, or the holder of this address")
)

func TestMain(m *testing.M) { runner.Main(m, runner.Ordinary, nil) }

const (
	controller, clientNode = "node-1", "node-2"
	clusterFile            = "api: {address: 10.147.100.2}\nloadBalancer: {pools: [10.147.100.200-10.147.100.209]}\n"
)

var webNodes = []string{"node-3", "node-4"}

// run is one seed's cluster, and its clients.
type run struct {
	*cluster.Cluster
	t       *testing.T
	dice    *rand.Rand
	clients []*client
	ledger  *ledger
	news    int // counts the changes that show whether a worker hears the API
	// allowances are those of the fault at hand.
	allowances []allowance
}

func TestServing(t *testing.T) {
	pattern, err := regexp.Compile(*only)
	cluster.Must(t, err)
	kinds := slices.DeleteFunc(allFaults(), func(f fault) bool { return !pattern.MatchString(f.name) })
	if len(kinds) == 0 {
		t.Fatalf("no fault in faults_test.go matches %q", *only)
	}
	r := &run{Cluster: cluster.New(t), t: t, dice: rand.New(rand.NewPCG(*seed, 0))}
	r.Up(t, "--nodes 4 --config "+cluster.File(t, "cluster.yaml", clusterFile))
	r.Metroctl(t, "node remove role kw", controller)
	r.startClients()

	injected, longest := map[string]int{}, map[string]time.Duration{}
	defer func() { r.report(injected, longest) }()
	for i := range *faults {
		// Each kind has its turn before any has another.
		if i%len(kinds) == 0 {
			r.dice.Shuffle(len(kinds), func(i, j int) { kinds[i], kinds[j] = kinds[j], kinds[i] })
		}
		f := kinds[i%len(kinds)]
		t.Logf("%s %s", time.Now().UTC().Format(clock), f.name)
		injected[f.name]++
		r.allowances = nil
		f.inject(r)
		r.settle()
		for _, c := range r.clients {
			key := f.name + ": " + c.name
			longest[key] = max(longest[key], c.judge(t, f.name, r.allowances))
		}
		r.ledger.verify(t)
	}
}

// settle returns once the cluster is whole, and every client has been served for a while.
func (r *run) settle() {
	api := r.KubernetesAt(r.Node(r.t, controller).Address)
	cluster.Eventually(r.t, "both web pods to be endpoints", func() error {
		list, err := api.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).List(r.t.Context(), metav1.ListOptions{LabelSelector: "kubernetes.io/service-name=anywhere"})
		if err != nil {
			return err
		}
		var targets []string
		for _, slice := range list.Items {
			for _, e := range slice.Endpoints {
				if *e.Conditions.Ready {
					targets = append(targets, e.Addresses[0])
				}
			}
		}
		if len(targets) != len(webNodes) {
			return fmt.Errorf("the endpoints are %q", targets)
		}
		return nil
	})
	r.awaitWatches(api)
	since := time.Now()
	for _, c := range r.clients {
		cluster.Eventually(r.t, c.name+" to be served", func() error { return c.steadySince(since) })
	}
}

// awaitWatches changes an endpoint, and waits for each worker to hear of it. Kubernetes' clients back
// off from an API that was away, each watch by itself, and until they return the next fault would be a second one.
func (r *run) awaitWatches(api kubernetes.Interface) {
	r.news++
	address, node := netip.AddrFrom4([4]byte{198, 18, byte(r.news >> 8), byte(r.news)}).String(), fmt.Sprint("news-", r.news)
	patch := fmt.Appendf(nil, `{"endpoints": [{"addresses": [%q], "nodeName": %q}]}`, address, node)
	cluster.Eventually(r.t, "a write", func() error {
		_, err := api.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Patch(r.t.Context(), "news", types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	})
	for _, name := range append([]string{clientNode}, webNodes...) {
		worker := r.Node(r.t, name)
		cluster.Eventually(r.t, name+" to hear of a new endpoint", func() error {
			var saved storedv1.Addresses
			if err := storage.Load(worker.Path(storage.RunDir+"/worker/addresses"), &saved); err != nil {
				return err
			}
			if !slices.ContainsFunc(saved.GetAddresses(), func(a *storedv1.Address) bool { return slices.Contains(a.GetWorkers(), node) }) {
				return errors.New("its load balancer has not")
			}
			return cluster.Contains(worker.Nft(r.t, "list ruleset"), address+":80")
		})
	}
}

func (r *run) report(injected map[string]int, longest map[string]time.Duration) {
	var b strings.Builder
	for _, name := range slices.Sorted(maps.Keys(injected)) {
		fmt.Fprintf(&b, "faults\t%s\t%d\n", name, injected[name])
	}
	for _, key := range slices.Sorted(maps.Keys(longest)) {
		if longest[key] > 0 {
			fmt.Fprintf(&b, "last failure\t%s\t%.1f s\n", key, longest[key].Seconds())
		}
	}
	for _, c := range r.clients {
		fmt.Fprintf(&b, "requests\t%s\t%d\tfailed\t%d\n", c.name, c.judged, c.failed)
	}
	if r.t.Failed() {
		r.t.Logf("to repeat the faults: make serving SEED=%d FAULTS=%d", *seed, *faults)
	}
	r.t.Logf("seed %d\n%sacknowledged writes\t%d", *seed, &b, r.ledger.verified)
}
