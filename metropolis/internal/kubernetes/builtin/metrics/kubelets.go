package metrics

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/klog/v2"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"
)

const (
	// window is about the time over which a kubelet averages the use of processors.
	window = 10 * time.Second
	// sampleLifetime bounds how often any number of readers can make this apiserver ask one kubelet.
	sampleLifetime = 5 * time.Second
	fetchTimeout   = 10 * time.Second
	maxFetches     = 64
)

// kubelets asks them for what their pods use, and remembers each answer for a moment.
type kubelets struct {
	nodes corelisters.NodeLister
	fetch func(ctx context.Context, node string) (*stats.Summary, error)

	mu     sync.Mutex // guards recent
	recent map[string]*sample
}

// A sample is one answer of a kubelet. It is empty if that gave none.
type sample struct {
	taken sync.Once
	node  *metricsv1beta1.NodeMetrics
	pods  map[string]*metricsv1beta1.PodMetrics // by the UID that the kubelet knows
}

// throughAPI has the apiserver dial the kubelets, with the address and the certificates that it uses for logs.
func throughAPI(loopback kubernetes.Interface) func(context.Context, string) (*stats.Summary, error) {
	return func(ctx context.Context, node string) (*stats.Summary, error) {
		body, err := loopback.CoreV1().RESTClient().Get().Resource("nodes").Name(node).SubResource("proxy").
			Suffix("stats/summary").Param("only_cpu_and_memory", "true").SetHeader("Accept", "application/json").DoRaw(ctx)
		if err != nil {
			return nil, err
		}
		summary := new(stats.Summary)
		return summary, json.Unmarshal(body, summary)
	}
}

// sampleAll returns a sample for each of the nodes, unless ctx ends first.
func (k *kubelets) sampleAll(ctx context.Context, nodes []string) (map[string]*sample, error) {
	samples := map[string]*sample{}
	var fetches errgroup.Group
	fetches.SetLimit(maxFetches)
	for _, node := range nodes {
		if samples[node] == nil && ctx.Err() == nil {
			s := k.current(node)
			samples[node] = s
			fetches.Go(func() error {
				s.taken.Do(func() { k.take(node, s) })
				return ctx.Err()
			})
		}
	}
	return samples, cmp.Or(fetches.Wait(), ctx.Err())
}

func (k *kubelets) current(node string) *sample {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.recent[node] == nil {
		k.recent[node] = new(sample)
	}
	return k.recent[node]
}

// take has no caller's context, since others may be waiting for the same sample.
func (k *kubelets) take(name string, s *sample) {
	defer k.forgetSoon(name)
	if node, err := k.nodes.Get(name); err != nil || silent(node) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), fetchTimeout)
	defer cancel()
	summary, err := k.fetch(ctx, name)
	if err != nil {
		klog.ErrorS(err, "A kubelet gives no metrics", "node", name)
		return
	}
	s.read(summary)
}

func (k *kubelets) forgetSoon(node string) {
	time.AfterFunc(sampleLifetime, func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		delete(k.recent, node)
	})
}

// silent reports whether a kubelet has stopped reporting, so that to ask it would only hold up the answer.
func silent(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	})
}

// read leaves out a pod unless all its containers have figures: an autoscaler would take a part for the whole.
func (s *sample) read(summary *stats.Summary) {
	if usage := usageOf(summary.Node.CPU, summary.Node.Memory); usage != nil {
		s.node = &metricsv1beta1.NodeMetrics{Timestamp: summary.Node.CPU.Time, Window: metav1.Duration{Duration: window}, Usage: usage}
	}
	s.pods = map[string]*metricsv1beta1.PodMetrics{}
	for _, pod := range summary.Pods {
		m := &metricsv1beta1.PodMetrics{Window: metav1.Duration{Duration: window}}
		for _, container := range pod.Containers {
			if usage := usageOf(container.CPU, container.Memory); usage != nil {
				m.Containers = append(m.Containers, metricsv1beta1.ContainerMetrics{Name: container.Name, Usage: usage})
				if m.Timestamp.IsZero() || container.CPU.Time.Before(&m.Timestamp) {
					m.Timestamp = container.CPU.Time
				}
			}
		}
		if len(m.Containers) > 0 && len(m.Containers) == len(pod.Containers) {
			slices.SortFunc(m.Containers, func(a, b metricsv1beta1.ContainerMetrics) int { return cmp.Compare(a.Name, b.Name) })
			s.pods[pod.PodRef.UID] = m
		}
	}
}

func usageOf(cpu *stats.CPUStats, memory *stats.MemoryStats) corev1.ResourceList {
	if cpu == nil || cpu.UsageNanoCores == nil || memory == nil || memory.WorkingSetBytes == nil {
		return nil
	}
	return corev1.ResourceList{
		corev1.ResourceCPU:    *resource.NewScaledQuantity(int64(min(*cpu.UsageNanoCores, math.MaxInt64)), resource.Nano),
		corev1.ResourceMemory: *resource.NewQuantity(int64(min(*memory.WorkingSetBytes, math.MaxInt64)), resource.BinarySI),
	}
}
