// Package netpolicy enforces NetworkPolicies in nftables.
//
//	Pods ─► Publisher ─► a digest for each node ─┐
//	        (controllers)                        ├─► Enforcer ─► one table
//	NetworkPolicies, Namespaces ─────────────────┤   (workers)
//	the node's own links, as CNI recorded them ──┘
//
// A worker reads digests because it may not read other nodes' Pods.
//
// While the cluster has a policy, nothing is forwarded to or from a pod's link
// until the transaction that also brings that pod's rules. A connection is
// judged by the nodes at both ends, each applying both ends' policies. A node
// always knows who has its own addresses, so a reused address carries no rights
// even to a node whose view is stale.
//
// While the cluster has no policy there are no digests and no table.
package netpolicy

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	coreinformers "k8s.io/client-go/informers/core/v1"
	networkinginformers "k8s.io/client-go/informers/networking/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/pkg/supervisor"
)

const (
	// confirmTimeout bounds the question whether a new pod's policies are known. Other changes wait meanwhile.
	confirmTimeout = 10 * time.Second
	// confirmInterval is the pause before an API that gave no answer is asked again.
	confirmInterval = time.Second
	// maxRemembered bounds the pods that are remembered beyond the end of their links.
	maxRemembered = 4096
)

// Enforcer is the configuration of policy on one worker.
type Enforcer struct {
	Namespace  string       // where the digests are
	PodCIDR    netip.Prefix // this node's part of the pod range
	Gateway    netip.Addr   // this node's address as its pods see it
	CNIResults string       // the directory in which the runtime records pods' links
}

// Guard holds back new pods until [Enforcer.Run] has learned the policies. It
// must return before the kubelet starts. Rules that are in force stay so.
func (e Enforcer) Guard(ctx context.Context) error {
	if _, exists, err := admittedLinks(); err != nil || exists {
		return err
	}
	links, err := readLinks(e.CNIResults)
	if err != nil {
		return err
	}
	return nft.Load(ctx, new(compiler).compile(view{links: links}).script(ruleset{}))
}

// Run keeps the rules current until ctx ends, and leaves them in force.
func (e Enforcer) Run(ctx context.Context, client kubernetes.Interface) error {
	var group informercache.Group
	defer group.Close()
	stop, err := watchLinks(e.CNIResults, group.Wake)
	if err != nil {
		return err
	}
	defer stop()

	s := &enforcement{Enforcer: e, client: client, askAgain: time.AfterFunc(confirmInterval, group.Wake)}
	defer s.askAgain.Stop()
	if s.admitted, s.guarded, err = admittedLinks(); err != nil {
		return err
	}
	if s.policies, err = followPolicies(ctx, &group, client); err != nil {
		return err
	}
	s.namespaces, err = informercache.Follow[*corev1.Namespace](ctx, &group, coreinformers.NewNamespaceInformer(client, 0, nil), nil)
	if err != nil {
		return err
	}
	if s.digests, err = followDigests(ctx, &group, client, e.Namespace); err != nil {
		return err
	}
	return group.Reconcile(ctx, func() error { return s.reconcile(ctx) })
}

func followPolicies(ctx context.Context, g *informercache.Group, client kubernetes.Interface) (func() []*networkingv1.NetworkPolicy, error) {
	informer := networkinginformers.NewNetworkPolicyInformer(client, metav1.NamespaceAll, 0, nil)
	return informercache.Follow(ctx, g, informer, func(p *networkingv1.NetworkPolicy) { p.Annotations = nil })
}

// An enforcement is one run of an Enforcer.
type enforcement struct {
	Enforcer
	client     kubernetes.Interface
	policies   func() []*networkingv1.NetworkPolicy
	namespaces func() []*corev1.Namespace
	digests    func() []*corev1.ConfigMap
	askAgain   *time.Timer // brings another reconcile

	guarded  bool            // whether the table exists
	admitted map[string]bool // the names of the links that may carry traffic
	running  map[string]bool // the UIDs of the pods that have been admitted, and may get a new link

	compiler  compiler
	loaded    ruleset
	described digestCache
}

func (s *enforcement) reconcile(ctx context.Context) error {
	links, err := readLinks(s.CNIResults)
	if err != nil {
		return err
	}
	known, arrivals, held := s.sortLinks(ctx, links)
	v := view{links: slices.Concat(known, arrivals), policies: s.policies()}
	var rules ruleset
	var script string
	guarded := len(v.policies) > 0 || held > 0
	if guarded {
		if err := s.populate(&v); err != nil {
			return err
		}
		rules = s.compiler.compile(v)
		script = rules.script(s.loaded)
	} else if s.guarded {
		script, s.compiler, s.described = removal, compiler{}, nil
	}
	// Without a table, the arrivals' connections may be their own already.
	if s.guarded && guarded {
		if err := forgetConnections(arrivals, s.Gateway); err != nil {
			return err
		}
	}
	if script != "" {
		if err := nft.Load(ctx, script); err != nil {
			return err
		}
	}
	s.loaded, s.guarded, s.admitted = rules, guarded, map[string]bool{}
	if s.running == nil || len(s.running) > maxRemembered {
		s.running = map[string]bool{}
	}
	for _, l := range v.links {
		s.admitted[l.name], s.running[l.podUID] = true, true
	}
	supervisor.Note(ctx, fmt.Sprintf("policies: %d, pods held back: %d", len(v.policies), held))
	return nil
}

// sortLinks returns the links that were admitted before, those that can be now,
// and how many must wait.
func (s *enforcement) sortLinks(ctx context.Context, links []link) (known, arrivals []link, held int) {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	for _, l := range links {
		switch {
		case s.admitted[l.name]:
			known = append(known, l)
		// A pod whose sandbox restarts has run under these rules, and needs no API to go on.
		case s.running[l.podUID] || s.current(ctx, l.namespace):
			arrivals = append(arrivals, l)
		default:
			held++
		}
	}
	return known, arrivals, held
}

// current reports whether the cache is known to have all of a namespace's policies, since
// the kubelet's watch may be ahead of ours.
func (s *enforcement) current(ctx context.Context, namespace string) bool {
	latest, err := s.client.NetworkingV1().NetworkPolicies(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		supervisor.Log(ctx).Warn("holding a new pod back until its policies are known", zap.Error(err))
		s.askAgain.Reset(confirmInterval)
		return false
	}
	cached := s.policies()
	for _, want := range latest.Items {
		if !slices.ContainsFunc(cached, func(p *networkingv1.NetworkPolicy) bool {
			return p.UID == want.UID && p.Generation >= want.Generation
		}) {
			return false
		}
	}
	return true
}

// populate adds the namespaces and pods to v. The API's word on who has one of
// this node's addresses can be stale, so that is taken from the links.
func (s *enforcement) populate(v *view) error {
	v.namespaces = map[string]labels.Set{}
	for _, namespace := range s.namespaces() {
		v.namespaces[namespace.Name] = namespace.Labels
	}
	pods, err := s.described.update(s.digests(), time.Now())
	if err != nil {
		return err
	}
	described := map[string]pod{}
	for _, p := range pods {
		described[p.UID] = p
		if p.Address.Is4() && !s.PodCIDR.Contains(p.Address) {
			v.pods = append(v.pods, p)
		}
	}
	for _, l := range v.links {
		if p, ok := described[l.podUID]; ok {
			p.Address = l.address
			v.pods = append(v.pods, p)
		} else {
			v.strangers = append(v.strangers, l)
		}
	}
	return nil
}
