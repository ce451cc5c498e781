package netpolicy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"metropolis.local/metropolis/internal/kubernetes/fakeapi"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

func newPod(namespace, name string, set labels.Set, address string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(name), Labels: set},
		Spec:       corev1.PodSpec{NodeName: "node-1", Containers: []corev1.Container{{}}},
		Status:     corev1.PodStatus{PodIP: address},
	}
}

// newPolicy selects all pods of the namespace x.
func newPolicy(name string, rules ...networkingv1.NetworkPolicyIngressRule) *networkingv1.NetworkPolicy {
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Namespace: "x", Name: name, UID: types.UID(name)},
		Spec:       networkingv1.NetworkPolicySpec{PolicyTypes: []networkingv1.PolicyType{"Ingress"}, Ingress: rules},
	}
}

func trustedOnly() *networkingv1.NetworkPolicy {
	return newPolicy("trusted", networkingv1.NetworkPolicyIngressRule{
		From: []networkingv1.NetworkPolicyPeer{{PodSelector: &metav1.LabelSelector{MatchLabels: labels.Set{"trusted": "yes"}}}},
	})
}

// A node is an enforcement whose caches the test fills by hand.
type node struct {
	*enforcement
	t      *testing.T
	api    *fake.Clientset
	cached []*networkingv1.NetworkPolicy
	pods   []*corev1.Pod
	probes uint16
}

func newNode(t *testing.T) *node {
	reset(t)
	n := &node{t: t, api: fakeapi.New()}
	n.enforcement = &enforcement{
		Enforcer:   Enforcer{Namespace: "digests", PodCIDR: netip.MustParsePrefix(podCIDR), Gateway: netip.MustParseAddr(gateway), CNIResults: t.TempDir()},
		client:     n.api,
		askAgain:   time.NewTimer(time.Hour),
		policies:   func() []*networkingv1.NetworkPolicy { return n.cached },
		namespaces: func() []*corev1.Namespace { return nil },
		digests: func() []*corev1.ConfigMap {
			return []*corev1.ConfigMap{{Data: map[string]string{digestKey: encodeDigest(describeAll(n.pods)["pods.node-1"])}}}
		},
	}
	return n
}

// attach gives a pod a link, and records it as the runtime would.
func (n *node) attach(p *corev1.Pod, link, address string) *host {
	h := newHost(n.t, link, address)
	record := fmt.Sprintf(`{"cniArgs":[["K8S_POD_NAMESPACE",%q],["K8S_POD_UID",%q]],
		"result":{"interfaces":[{"name":%q},{"name":"eth0","sandbox":"/run/netns/a"}],"ips":[{"address":"%s/24"}]}}`,
		p.Namespace, p.UID, link, address)
	must(0, os.WriteFile(filepath.Join(n.CNIResults, link), []byte(record), 0o600))
	return h
}

func (n *node) step() {
	n.t.Helper()
	if err := n.reconcile(n.t.Context()); err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) reaches(from, to *host) bool {
	n.probes++
	p := probe{from: from, to: to, protocol: "TCP", port: 80, source: 1024 + n.probes}
	return deliver(p)[p]
}

func (n *node) expect(from, to *host, want bool, when string) {
	n.t.Helper()
	if got := n.reaches(from, to); got != want {
		n.t.Fatalf("%s: %s reaches %s is %t", when, from.address, to.address, got)
	}
}

func tableExists() bool {
	_, exists, err := admittedLinks()
	return must(exists, err)
}

func TestANewPodIsNeverUnprotected(t *testing.T) {
	n, outside := newNode(t), newHost(t, "uplink", "192.0.2.1")
	old := n.attach(newPod("y", "old", nil, ""), "veth00000002", "10.192.1.2")
	must(0, n.Guard(t.Context()))
	n.expect(outside, old, true, "a pod that ran before the guard")
	n.admitted, n.guarded = map[string]bool{old.link: true}, true

	fresh := newPod("x", "fresh", nil, "")
	h := n.attach(fresh, "veth00000003", "10.192.1.3")
	n.expect(outside, h, false, "before the policies are known")
	n.expect(h, outside, false, "before the policies are known")

	must(0, n.api.Tracker().Add(trustedOnly()))
	n.step()
	n.expect(outside, h, false, "while the cache lags")

	n.cached = append(n.cached, trustedOnly())
	n.step()
	n.expect(outside, h, false, "before its labels are known")
	n.expect(outside, old, true, "a namespace with no policy")

	n.pods = append(n.pods, fresh)
	n.step()
	n.expect(outside, h, false, "under its policy")
	n.expect(h, outside, true, "before the API knows its address")

	n.cached = append(n.cached, newPolicy("open", networkingv1.NetworkPolicyIngressRule{}))
	n.digests = func() []*corev1.ConfigMap { return nil }
	n.step()
	n.expect(outside, h, true, "while the digests are gone")

	n.cached = nil
	if n.step(); tableExists() {
		t.Error("the table outlived the last policy")
	}
}

func TestAnOverloadedAPIAdmitsNoNewPod(t *testing.T) {
	n, outside := newNode(t), newHost(t, "uplink", "192.0.2.1")
	old := newPod("x", "old", nil, "")
	first := n.attach(old, "veth00000002", "10.192.1.2")
	n.step()
	overloaded := true
	n.api.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return overloaded, nil, errors.New("too many requests")
	})
	first.unplug()
	n.step()
	restarted, fresh := n.attach(old, "veth00000003", "10.192.1.3"), n.attach(newPod("x", "fresh", nil, ""), "veth00000004", "10.192.1.4")
	n.step()
	n.expect(outside, restarted, true, "a pod whose sandbox restarts")
	n.expect(outside, fresh, false, "a pod whose policies may not have arrived")

	overloaded = false
	<-n.askAgain.C
	n.step()
	n.expect(outside, fresh, true, "once the API has answered")
}

func TestAReusedAddressCarriesNoRights(t *testing.T) {
	n, server := newNode(t), newHost(t, "mesh", "10.192.2.2")
	trusted, next := newPod("x", "trusted", labels.Set{"trusted": "yes"}, "10.192.1.2"), newPod("x", "next", nil, "")
	n.cached = append(n.cached, trustedOnly())
	n.pods = append(n.pods, trusted, next, newPod("x", "server", nil, "10.192.2.2"))
	first := n.attach(trusted, "veth00000002", "10.192.1.2")
	n.step()
	request := probe{from: first, to: server, protocol: "UDP", port: 80, source: 999}
	reply := probe{from: server, to: first, protocol: "UDP", port: 999, source: 80}
	if got := deliver(request, reply); !got[request] || !got[reply] {
		t.Fatalf("the trusted pod's exchange: %v", got)
	}

	// The API still says that the trusted pod has the address.
	first.unplug()
	second := n.attach(next, "veth00000003", "10.192.1.2")
	request.from, reply.to = second, second
	for _, when := range []string{"before it is admitted", "once it is admitted"} {
		n.expect(second, server, false, when)
		if got := deliver(request, reply); got[request] || got[reply] {
			t.Fatalf("%s, the next pod shares the last one's connection: %v", when, got)
		}
		n.step()
	}
	n.expect(second, newHost(t, "uplink", "192.0.2.1"), true, "its own rights")
}

// run serves until the function that it returns is called.
func run(t *testing.T, services map[string]supervisor.Service) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		_ = supervisor.New(logtree.New()).Run(ctx, func(ctx context.Context) error {
			for name, service := range services {
				supervisor.Start(ctx, name, service)
			}
			return supervisor.Wait(ctx)
		})
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("waited in vain for", what)
		}
	}
}

func TestRulesOutlastTheEnforcerAndTheAPI(t *testing.T) {
	n, outside := newNode(t), newHost(t, "uplink", "192.0.2.1")
	client, server := newPod("x", "client", labels.Set{"trusted": "yes"}, ""), newPod("x", "server", nil, "")
	client.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "PASSWORD", Value: "hunter2"}}
	api := fakeapi.New(client, server, trustedOnly())
	digests := func() []corev1.ConfigMap {
		return must(api.CoreV1().ConfigMaps(n.Namespace).List(t.Context(), metav1.ListOptions{})).Items
	}
	services := map[string]supervisor.Service{
		"publisher": Publisher{Client: api, Namespace: n.Namespace}.Run,
		"enforcer":  func(ctx context.Context) error { return n.Run(ctx, api) },
	}
	must(0, n.Guard(t.Context()))
	stop := run(t, services)
	from, to := n.attach(client, "veth00000002", "10.192.1.2"), n.attach(server, "veth00000003", "10.192.1.3")
	await(t, "the pods to be admitted", func() bool { return n.reaches(from, to) })
	if digest := digests()[0].Data[digestKey]; strings.Contains(digest, "hunter2") {
		t.Errorf("the digest gives away a pod's environment: %s", digest)
	}
	stop()

	must(0, n.Guard(t.Context()))
	if admitted, _, err := admittedLinks(); err != nil || len(admitted) != 2 || !admitted[from.link] {
		t.Errorf("the next run would take %v to be admitted: %v", admitted, err)
	}
	asked := make(chan struct{})
	ask := sync.OnceFunc(func() { close(asked) })
	n.api.PrependReactor("*", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		ask()
		return true, nil, errors.New("the API is away")
	})
	stop = run(t, map[string]supervisor.Service{"enforcer": func(ctx context.Context) error { return n.Run(ctx, n.api) }})
	<-asked
	n.expect(from, to, true, "with no API")
	n.expect(outside, to, false, "with no API")
	stop()

	must(0, api.NetworkingV1().NetworkPolicies("x").Delete(t.Context(), "trusted", metav1.DeleteOptions{}))
	run(t, services)
	await(t, "the table and the digests to go", func() bool { return !tableExists() && len(digests()) == 0 })
}
