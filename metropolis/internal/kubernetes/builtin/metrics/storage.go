package metrics

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/generic"
	corelisters "k8s.io/client-go/listers/core/v1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"
)

// nodeStorage and podStorage answer for the objects that Kubernetes has, so a kubelet can add none of its own.
type (
	nodeStorage struct{ *kubelets }
	podStorage  struct {
		*kubelets
		pods corelisters.PodLister
	}
)

func (*kubelets) Destroy() {}

func (nodeStorage) New() runtime.Object     { return &metricsv1beta1.NodeMetrics{} }
func (nodeStorage) NewList() runtime.Object { return &metricsv1beta1.NodeMetricsList{} }
func (nodeStorage) NamespaceScoped() bool   { return false }
func (nodeStorage) GetSingularName() string { return "" } // or `kubectl get node` could mean these

func (podStorage) New() runtime.Object     { return &metricsv1beta1.PodMetrics{} }
func (podStorage) NewList() runtime.Object { return &metricsv1beta1.PodMetricsList{} }
func (podStorage) NamespaceScoped() bool   { return true }
func (podStorage) GetSingularName() string { return "" }

func (s nodeStorage) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	node, err := s.nodes.Get(name)
	if err != nil {
		return nil, err
	}
	found, err := s.measure(ctx, []*corev1.Node{node})
	if err != nil || len(found) == 0 {
		return nil, cmp.Or[error](err, apierrors.NewNotFound(metricsv1beta1.Resource("nodemetrics"), name))
	}
	return &found[0], nil
}

func (s nodeStorage) List(ctx context.Context, options *internalversion.ListOptions) (runtime.Object, error) {
	nodes, err := selected(s.nodes.List, options)
	if err != nil {
		return nil, err
	}
	found, err := s.measure(ctx, nodes)
	return &metricsv1beta1.NodeMetricsList{Items: found}, err
}

func (s nodeStorage) measure(ctx context.Context, nodes []*corev1.Node) (found []metricsv1beta1.NodeMetrics, err error) {
	var names []string
	for _, node := range nodes {
		names = append(names, node.Name)
	}
	samples, err := s.sampleAll(ctx, names)
	if err != nil {
		return nil, err
	}
	for _, node := range nodes {
		if m := samples[node.Name].node.DeepCopy(); m != nil {
			m.ObjectMeta = metaOf(node)
			found = append(found, *m)
		}
	}
	return found, nil
}

func (s podStorage) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	pod, err := s.pods.Pods(request.NamespaceValue(ctx)).Get(name)
	if err != nil {
		return nil, err
	}
	found, err := s.measure(ctx, []*corev1.Pod{pod})
	if err != nil || len(found) == 0 {
		return nil, cmp.Or[error](err, apierrors.NewNotFound(metricsv1beta1.Resource("podmetrics"), pod.Namespace+"/"+name))
	}
	return &found[0], nil
}

func (s podStorage) List(ctx context.Context, options *internalversion.ListOptions) (runtime.Object, error) {
	pods, err := selected(s.pods.Pods(request.NamespaceValue(ctx)).List, options)
	if err != nil {
		return nil, err
	}
	found, err := s.measure(ctx, pods)
	return &metricsv1beta1.PodMetricsList{Items: found}, err
}

func (s podStorage) measure(ctx context.Context, pods []*corev1.Pod) (found []metricsv1beta1.PodMetrics, err error) {
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return pod.Status.Phase != corev1.PodRunning })
	var nodes []string
	for _, pod := range pods {
		nodes = append(nodes, pod.Spec.NodeName)
	}
	samples, err := s.sampleAll(ctx, nodes)
	if err != nil {
		return nil, err
	}
	for _, pod := range pods {
		uid := cmp.Or(pod.Annotations[corev1.MirrorPodAnnotationKey], string(pod.UID))
		if m := samples[pod.Spec.NodeName].pods[uid].DeepCopy(); m != nil {
			m.ObjectMeta = metaOf(pod)
			found = append(found, *m)
		}
	}
	return found, nil
}

// selected returns the objects that a list asks for, in order.
func selected[T metav1.Object](list func(labels.Selector) ([]T, error), options *internalversion.ListOptions) ([]T, error) {
	selector := options.LabelSelector
	if selector == nil {
		selector = labels.Everything()
	}
	objects, err := list(selector)
	objects = slices.DeleteFunc(objects, func(object T) bool {
		meta := metaOf(object)
		return options.FieldSelector != nil && !options.FieldSelector.Matches(generic.ObjectMetaFieldsSet(&meta, true))
	})
	slices.SortFunc(objects, func(a, b T) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	return objects, err
}

func metaOf(object metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: object.GetName(), Namespace: object.GetNamespace(), Labels: object.GetLabels(), CreationTimestamp: metav1.Now()}
}
