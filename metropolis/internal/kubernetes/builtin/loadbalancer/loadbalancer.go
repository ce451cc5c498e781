// Package loadbalancer gives Services of type LoadBalancer their addresses.
//
//	Allocator (controllers) ─► ledger ─┬─► the Service's status ─► kube-proxy
//	                                   └─► FollowAddresses (workers) ─► package announce
//
// The ledger is one ConfigMap, so no address can be given by mistake to two, however many
// controllers write. A Service keeps its address until it is deleted, changes
// its type or asks for another, even if the pools change. With no pool, it is
// served on the workers' own addresses.
package loadbalancer

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	coreinformers "k8s.io/client-go/informers/core/v1"
	discoveryinformers "k8s.io/client-go/informers/discovery/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

const (
	// Class is the loadBalancerClass that is served, besides none.
	Class = "metropolis.local/load-balancer"

	ledgerName = "load-balancers"
	// excludedKey is the ledger's annotation that names the workers which are to hold no address. Workers do not watch Nodes.
	excludedKey = "metropolis.local/excluded-nodes"
	ofOurType   = "spec.type=" + string(corev1.ServiceTypeLoadBalancer)
)

// A ledger maps a Service's UID to its address, or to onWorkers.
type ledger map[string]string

const onWorkers = "workers"

// address is not ok for a Service that has none to itself.
func (l ledger) address(s *corev1.Service) (address netip.Addr, ok bool) {
	address, err := netip.ParseAddr(l[string(s.UID)])
	return address, err == nil
}

func ours(s *corev1.Service) bool {
	return s.Spec.Type == corev1.ServiceTypeLoadBalancer && ptr.Deref(s.Spec.LoadBalancerClass, Class) == Class
}

// caches is what both halves follow.
type caches struct {
	informercache.Group
	client   kubernetes.Interface
	services func() []*corev1.Service
	ledgers  func() []*corev1.ConfigMap          // at most one
	slices   func() []*discoveryv1.EndpointSlice // nil until needed
}

func (m *caches) follow(ctx context.Context, namespace string) (err error) {
	services := coreinformers.NewFilteredServiceInformer(m.client, metav1.NamespaceAll, 0, nil, func(o *metav1.ListOptions) {
		o.FieldSelector = ofOurType
	})
	if m.services, err = informercache.Follow[*corev1.Service](ctx, &m.Group, services, nil); err != nil {
		return err
	}
	ledgers := coreinformers.NewFilteredConfigMapInformer(m.client, namespace, 0, nil, func(o *metav1.ListOptions) {
		o.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, ledgerName).String()
	})
	m.ledgers, err = informercache.Follow[*corev1.ConfigMap](ctx, &m.Group, ledgers, nil)
	return err
}

func (m *caches) ledger() ledger {
	for _, stored := range m.ledgers() {
		return stored.Data
	}
	return nil
}

func (m *caches) excludedNodes() []string {
	for _, stored := range m.ledgers() {
		return strings.Fields(stored.Annotations[excludedKey])
	}
	return nil
}

// readyNodes returns, by NAMESPACE/NAME of a Service, the sorted names of the nodes that have a ready endpoint of it.
func (m *caches) readyNodes(ctx context.Context) (_ map[string][]string, err error) {
	if m.slices == nil {
		informer := discoveryinformers.NewEndpointSliceInformer(m.client, metav1.NamespaceAll, 0, nil)
		if m.slices, err = informercache.Follow[*discoveryv1.EndpointSlice](ctx, &m.Group, informer, nil); err != nil {
			return nil, err
		}
	}
	nodes := map[string][]string{}
	for _, slice := range m.slices() {
		service := slice.Namespace + "/" + slice.Labels[discoveryv1.LabelServiceName]
		for _, endpoint := range slice.Endpoints {
			if endpoint.NodeName != nil && ptr.Deref(endpoint.Conditions.Ready, true) {
				nodes[service] = append(nodes[service], *endpoint.NodeName)
			}
		}
	}
	for service, names := range nodes {
		nodes[service] = slices.Compact(slices.Sorted(slices.Values(names)))
	}
	return nodes, nil
}
