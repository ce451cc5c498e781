package netpolicy

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

// A digest is a ConfigMap that describes the pods of one node.
const (
	digestPrefix = "pods." // and then the node's name
	digestLabel  = "metropolis.local/pod-digest"
	digestKey    = "pods.json"

	// maxPodSize keeps one pod's labels from crowding the others out of a
	// ConfigMap. A pod that is left out is cut off by any policy in its namespace.
	maxPodSize = 8 << 10
)

// A pod is as much of a Pod as a policy can refer to.
type pod struct {
	UID       string      `json:"uid"`
	Namespace string      `json:"namespace"`
	Labels    labels.Set  `json:"labels,omitempty"`
	Address   netip.Addr  `json:"address,omitzero"`
	Ports     []namedPort `json:"ports,omitempty"`
}

type namedPort struct {
	Name     string          `json:"name"`
	Protocol corev1.Protocol `json:"protocol"`
	Number   int32           `json:"number"`
}

// trimPod clears all that describe does not read.
func trimPod(p *corev1.Pod) {
	var ports []corev1.ContainerPort
	for _, c := range servingContainers(p) {
		ports = append(ports, c.Ports...)
	}
	p.Annotations, p.OwnerReferences = nil, nil
	p.Spec = corev1.PodSpec{NodeName: p.Spec.NodeName, HostNetwork: p.Spec.HostNetwork, Containers: []corev1.Container{{Ports: ports}}}
	p.Status = corev1.PodStatus{Phase: p.Status.Phase, PodIP: p.Status.PodIP}
}

func servingContainers(p *corev1.Pod) []corev1.Container {
	sidecars := slices.DeleteFunc(slices.Clone(p.Spec.InitContainers), func(c corev1.Container) bool {
		return c.RestartPolicy == nil || *c.RestartPolicy != corev1.ContainerRestartPolicyAlways
	})
	return slices.Concat(p.Spec.Containers, sidecars)
}

// describe is not ok for a Pod that has no address of its own and is not about to.
func describe(p *corev1.Pod) (d pod, ok bool) {
	if p.Spec.NodeName == "" || p.Spec.HostNetwork || p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed {
		return d, false
	}
	d = pod{UID: string(p.UID), Namespace: p.Namespace, Labels: p.Labels}
	d.Address, _ = netip.ParseAddr(p.Status.PodIP) // it has none at first
	for _, c := range servingContainers(p) {
		for _, port := range c.Ports {
			if port.Name != "" {
				d.Ports = append(d.Ports, namedPort{port.Name, port.Protocol, port.ContainerPort})
			}
		}
	}
	encoded, err := json.Marshal(d)
	return d, err == nil && len(encoded) <= maxPodSize
}

// describeAll returns the pods of each digest, by its name.
func describeAll(pods []*corev1.Pod) map[string][]pod {
	digests := map[string][]pod{}
	for _, p := range pods {
		if d, ok := describe(p); ok {
			name := digestPrefix + p.Spec.NodeName
			digests[name] = append(digests[name], d)
		}
	}
	for _, pods := range digests {
		slices.SortFunc(pods, func(a, b pod) int { return cmp.Compare(a.UID, b.UID) })
	}
	return digests
}

func encodeDigest(pods []pod) string {
	data, _ := json.Marshal(pods) // describe has encoded each
	return string(data)
}

func decodeDigest(digest *corev1.ConfigMap) (pods []pod, err error) {
	if err := json.Unmarshal([]byte(digest.Data[digestKey]), &pods); err != nil {
		return nil, fmt.Errorf("decoding the ConfigMap %s: %w", digest.Name, err)
	}
	return pods, nil
}

// linger is how long a digest that has vanished is still believed. It may have gone with its namespace,
// and without it a node's pods would be cut off. What it says of pods that have ended does no harm,
// since their node knows better.
const linger = 5 * time.Minute

// A digestCache has each digest, decoded, by name. The zero value is empty.
type digestCache map[string]*cachedDigest

type cachedDigest struct {
	source *corev1.ConfigMap
	pods   []pod
	// vanished is zero while the digest exists.
	vanished time.Time
}

// update returns the pods of all digests, in an order that does not change.
func (c *digestCache) update(digests []*corev1.ConfigMap, now time.Time) (all []pod, err error) {
	next, taken := digestCache{}, map[netip.Addr]bool{}
	for _, digest := range digests {
		cached := (*c)[digest.Name]
		if cached == nil || cached.source != digest {
			cached = &cachedDigest{source: digest}
			if cached.pods, err = decodeDigest(digest); err != nil {
				return nil, err
			}
		}
		next[digest.Name] = cached
		for _, p := range cached.pods {
			taken[p.Address] = p.Address.IsValid()
		}
	}
	for name, cached := range *c {
		if vanished := cmp.Or(cached.vanished, now); next[name] == nil && now.Sub(vanished) < linger {
			next[name] = &cachedDigest{vanished: vanished, pods: slices.DeleteFunc(cached.pods, func(p pod) bool { return taken[p.Address] })}
		}
	}
	*c = next
	for _, name := range slices.Sorted(maps.Keys(next)) {
		all = append(all, next[name].pods...)
	}
	return all, nil
}

func followDigests(ctx context.Context, g *informercache.Group, client kubernetes.Interface, namespace string) (func() []*corev1.ConfigMap, error) {
	informer := coreinformers.NewFilteredConfigMapInformer(client, namespace, 0, nil, func(o *metav1.ListOptions) { o.LabelSelector = digestLabel })
	return informercache.Follow[*corev1.ConfigMap](ctx, g, informer, nil)
}
