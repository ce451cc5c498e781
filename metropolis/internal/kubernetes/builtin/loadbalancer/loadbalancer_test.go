package loadbalancer

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"metropolis.local/metropolis/internal/kubernetes/fakeapi"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// api is a fake that, like the real one, refuses a write from an old version.
type api struct {
	*fake.Clientset
	t *testing.T
}

func newAPI(t *testing.T, objects ...runtime.Object) api {
	a, version := api{fakeapi.New(objects...), t}, 0
	a.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		write, ok := action.(clienttesting.CreateAction) // updates too
		if !ok {
			return false, nil, nil
		}
		object := write.GetObject().(metav1.Object)
		stored, err := a.Tracker().Get(action.GetResource(), action.GetNamespace(), object.GetName())
		if err == nil && stored.(metav1.Object).GetResourceVersion() != object.GetResourceVersion() {
			return true, nil, apierrors.NewConflict(action.GetResource().GroupResource(), object.GetName(), errors.New("stale"))
		}
		version++
		object.SetResourceVersion(strconv.Itoa(version))
		return false, nil, nil
	})
	return a
}

// controllerAddress is that of a node which is no worker.
func controllerAddress() []netip.Addr { return []netip.Addr{netip.MustParseAddr("10.0.7.1")} }

// allocate runs three controllers until the function that it returns is called.
func (a api) allocate(pools ...Pool) (stop func()) {
	return a.run(Allocator{Client: a, Namespace: "ledger", Pools: pools, NodeAddresses: controllerAddress}.Run)
}

func (a api) run(service supervisor.Service) (stop func()) {
	ctx, cancel := context.WithCancel(a.t.Context())
	var running sync.WaitGroup
	for range 3 {
		running.Go(func() { _ = supervisor.New(logtree.New()).Run(ctx, service) })
	}
	stop = func() { cancel(); running.Wait() }
	a.t.Cleanup(stop)
	synctest.Wait()
	return stop
}

func pool(first, last string) Pool {
	return Pool{netip.MustParseAddr(first), netip.MustParseAddr(last)}
}

func (a api) add(name string, spec corev1.ServiceSpec) {
	spec.Type = corev1.ServiceTypeLoadBalancer
	must(a.CoreV1().Services("x").Create(a.t.Context(), &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), CreationTimestamp: metav1.Now()}, Spec: spec,
	}, metav1.CreateOptions{}))
}

// settled returns each Service's addresses, once nothing more happens.
func (a api) settled() map[string]string {
	time.Sleep(time.Second)
	synctest.Wait()
	addresses := map[string]string{}
	for _, s := range must(a.CoreV1().Services("x").List(a.t.Context(), metav1.ListOptions{})).Items {
		if len(shown(&s)) > 0 {
			addresses[s.Name] = fmt.Sprint(shown(&s))
		}
	}
	return addresses
}

func (a api) expect(want map[string]string) {
	a.t.Helper()
	if diff := cmp.Diff(want, a.settled()); diff != "" {
		a.t.Fatalf("addresses (-want +got):\n%s", diff)
	}
}

func (a api) expectEvents(want map[string]string) {
	a.t.Helper()
	got := map[string]string{}
	for _, event := range must(a.CoreV1().Events("x").List(a.t.Context(), metav1.ListOptions{})).Items {
		got[event.InvolvedObject.Name] += event.Message
	}
	if diff := cmp.Diff(want, got); diff != "" {
		a.t.Errorf("events (-want +got):\n%s", diff)
	}
}

func worker(name, address string, ready corev1.ConditionStatus) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{
		Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}},
		Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}},
	}}
}

func TestPools(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newAPI(t, worker("node-1", "10.0.1.1", "True"))
		a.add("first", corev1.ServiceSpec{})
		a.add("named", corev1.ServiceSpec{LoadBalancerIP: "10.0.0.254", LoadBalancerClass: new(Class)})
		a.add("foreign", corev1.ServiceSpec{LoadBalancerClass: new("example.com/other")})
		stop := a.allocate(pool("10.0.0.254", "10.0.1.2"))
		a.expect(map[string]string{"named": "[10.0.0.254]", "first": "[10.0.1.2]"})

		a.add("late", corev1.ServiceSpec{})
		a.add("rival", corev1.ServiceSpec{LoadBalancerIP: "10.0.0.254"})
		a.add("stray", corev1.ServiceSpec{LoadBalancerIP: "192.0.2.1"})
		a.expect(map[string]string{"named": "[10.0.0.254]", "first": "[10.0.1.2]"})
		a.expectEvents(map[string]string{
			"late":  "no address in loadBalancer.pools is free",
			"rival": "the requested address 10.0.0.254 is in use: " + errNotShared.Error(),
			"stray": `the requested address "192.0.2.1" is not in loadBalancer.pools`,
		})

		must(0, a.CoreV1().Services("x").Delete(t.Context(), "first", metav1.DeleteOptions{}))
		want := map[string]string{"named": "[10.0.0.254]", "late": "[10.0.1.2]"}
		a.expect(want)
		must(0, a.CoreV1().ConfigMaps("ledger").Delete(t.Context(), ledgerName, metav1.DeleteOptions{}))
		a.expect(want)
		stop()
		stop = a.allocate(pool("10.0.9.1", "10.0.9.9"))
		a.expect(want)
		stop()

		a.run(Allocator{Client: a, Namespace: "ledger"}.Withdraw)
		a.expect(map[string]string{})
	})
}

func TestWorkersKeepAnnouncingWhileTheLedgerIsGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newAPI(t, &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{Namespace: "x", Name: "local-1", Labels: map[string]string{discoveryv1.LabelServiceName: "local"}},
			Endpoints:  []discoveryv1.Endpoint{{NodeName: new("node-1"), Conditions: discoveryv1.EndpointConditions{Ready: new(false)}}, {NodeName: new("node-2")}},
		})
		a.add("local", corev1.ServiceSpec{ExternalTrafficPolicy: "Local"})
		a.add("web", corev1.ServiceSpec{})
		stop := a.allocate(pool("10.0.0.1", "10.0.0.2"))
		var addresses event.Value[*storedv1.Addresses]
		a.run(func(ctx context.Context) error { return FollowAddresses(ctx, a, "ledger", &addresses) })
		want := &storedv1.Addresses{Addresses: []*storedv1.Address{{Ip: 10<<24 + 1, Restricted: true, Workers: []string{"node-2"}}, {Ip: 10<<24 + 2}}}
		expect := func(when string) {
			if a.settled(); !proto.Equal(addresses.Get(), want) {
				t.Fatalf("%s: got %v, want %v", when, addresses.Get(), want)
			}
		}
		expect("at first")
		stop()
		must(0, a.CoreV1().ConfigMaps("ledger").Delete(t.Context(), ledgerName, metav1.DeleteOptions{}))
		expect("with no ledger")
		must(0, a.CoreV1().Services("x").Delete(t.Context(), "web", metav1.DeleteOptions{}))
		want.Addresses = want.Addresses[:1]
		expect("once a Service has gone")
	})
}

func TestNoServiceGetsANodesAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newAPI(t, worker("node-2", "10.0.7.2", "True"))
		a.add("web", corev1.ServiceSpec{})
		a.add("bold", corev1.ServiceSpec{LoadBalancerIP: "10.0.7.1"})
		a.allocate(pool("10.0.7.1", "10.0.7.3"))
		a.expect(map[string]string{"web": "[10.0.7.3]"})
		a.expectEvents(map[string]string{"bold": "the requested address 10.0.7.1 is in use: it is a node's"})
	})
}

func TestWithNoPool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newAPI(t, worker("node-1", "10.0.0.1", "True"), worker("node-2", "10.0.0.2", "True"), worker("node-3", "10.0.0.3", "Unknown"),
			&discoveryv1.EndpointSlice{
				ObjectMeta: metav1.ObjectMeta{Namespace: "x", Name: "local-1", Labels: map[string]string{discoveryv1.LabelServiceName: "local"}},
				Endpoints: []discoveryv1.Endpoint{
					{NodeName: new("node-1"), Conditions: discoveryv1.EndpointConditions{Ready: new(false)}},
					{NodeName: new("node-2")},
				},
			})
		on := func(port int32) []corev1.ServicePort { return []corev1.ServicePort{{Protocol: "TCP", Port: port}} }
		a.allocate()
		a.add("web", corev1.ServiceSpec{Ports: on(80)})
		a.add("local", corev1.ServiceSpec{Ports: on(81), ExternalTrafficPolicy: "Local"})
		want := map[string]string{"web": "[10.0.0.1 10.0.0.2]", "local": "[10.0.0.2]"}
		a.expect(want)
		a.add("rival", corev1.ServiceSpec{Ports: on(80)})
		a.add("api", corev1.ServiceSpec{Ports: on(6443)})
		a.add("stats", corev1.ServiceSpec{Ports: on(7840)})
		a.expect(want)
		a.expectEvents(map[string]string{
			"rival": "port 80/TCP is taken on the workers' addresses, and loadBalancer.pools is empty",
			"api":   "port 6443/TCP is taken on the workers' addresses, and loadBalancer.pools is empty",
			"stats": "port 7840/TCP is taken on the workers' addresses, and loadBalancer.pools is empty",
		})
	})
}

func TestWorkersKeepTheirOwnPorts(t *testing.T) {
	service := &corev1.Service{Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeLoadBalancer, Ports: []corev1.ServicePort{{Protocol: "UDP", Port: 53}}}}
	if err := (Allocator{}).newPlan(nil, []*corev1.Service{service}, nil).refusals[service]; err != nil {
		t.Errorf("a free port is refused: %v", err)
	}
	if (Allocator{OwnPorts: []int32{53}}).newPlan(nil, []*corev1.Service{service}, nil).refusals[service] == nil {
		t.Error("a Service is given the port of the pods' DNS")
	}
}

func TestAddressesAreUniqueAndStable(t *testing.T) {
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			a, random := newAPI(t), rand.New(rand.NewPCG(seed, 0))
			a.allocate(pool("10.0.0.1", "10.0.0.5"))
			var live []string
			var before map[string]string
			for round := range 20 {
				for i := range 3 {
					if n := random.IntN(12); n < len(live) {
						must(0, a.CoreV1().Services("x").Delete(t.Context(), live[n], metav1.DeleteOptions{}))
						live = append(live[:n], live[n+1:]...)
					} else {
						live = append(live, fmt.Sprintf("s%d-%d", round, i))
						a.add(live[len(live)-1], corev1.ServiceSpec{})
					}
				}
				after, given := a.settled(), map[string]bool{}
				for _, name := range live {
					if before[name] != "" && after[name] != before[name] {
						t.Fatalf("seed %d: %s moved: %v, then %v", seed, name, before, after)
					}
					given[after[name]] = true
				}
				if delete(given, ""); len(given) != len(after) || len(after) != min(5, len(live)) {
					t.Fatalf("seed %d: %v were given %v", seed, live, after)
				}
				before = after
			}
		})
	}
}
