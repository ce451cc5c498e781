package metrics

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"
)

func TestOnlyWholeAndPresentPodsAreMeasured(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes, pods := cache.NewIndexer(cache.MetaNamespaceKeyFunc, nil), cache.NewIndexer(cache.MetaNamespaceKeyFunc, nil)
		for name, ready := range map[string]corev1.ConditionStatus{"good": "True", "failing": "True", "dead": "Unknown"} {
			_ = nodes.Add(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: "Ready", Status: ready}}}})
		}
		for name, node := range map[string]string{"whole": "good", "part": "good", "replaced": "good", "elsewhere": "failing", "lost": "dead"} {
			_ = pods.Add(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Spec: corev1.PodSpec{NodeName: node}, Status: corev1.PodStatus{Phase: "Running"}})
		}
		measured := stats.ContainerStats{Name: "c", CPU: &stats.CPUStats{UsageNanoCores: new(uint64(25e7))}, Memory: &stats.MemoryStats{WorkingSetBytes: new(uint64(3 << 20))}}
		var fetches atomic.Int32
		source := &kubelets{nodes: corelisters.NewNodeLister(nodes), recent: map[string]*sample{}, fetch: func(_ context.Context, node string) (*stats.Summary, error) {
			if fetches.Add(1); node != "good" {
				return nil, errors.New("no answer")
			}
			return &stats.Summary{Pods: []stats.PodStats{
				{PodRef: stats.PodReference{UID: "whole"}, Containers: []stats.ContainerStats{measured}},
				{PodRef: stats.PodReference{UID: "part"}, Containers: []stats.ContainerStats{measured, {Name: "new"}}},
				{PodRef: stats.PodReference{Name: "replaced", UID: "former"}, Containers: []stats.ContainerStats{measured}},
				{PodRef: stats.PodReference{UID: "elsewhere"}, Containers: []stats.ContainerStats{measured}},
			}}, nil
		}}
		expect := func(wantFetches int32) {
			t.Helper()
			list, err := podStorage{source, corelisters.NewPodLister(pods)}.List(t.Context(), &internalversion.ListOptions{})
			if err != nil {
				t.Fatal(err)
			}
			var got string
			for _, m := range list.(*metricsv1beta1.PodMetricsList).Items {
				got += fmt.Sprint(m.Name, " ", m.Containers[0].Usage.Cpu(), " ", m.Containers[0].Usage.Memory())
			}
			if got != "whole 250m 3Mi" || fetches.Load() != wantFetches {
				t.Errorf("got %q after %d fetches, want %d", got, fetches.Load(), wantFetches)
			}
		}
		expect(2)
		expect(2)
		time.Sleep(sampleLifetime + time.Second)
		expect(4)
	})
}
