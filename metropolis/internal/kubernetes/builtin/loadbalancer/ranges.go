package loadbalancer

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

// rangesManager is recorded by Kubernetes for as long as the field holds what was copied to it.
const rangesManager = "metropolis-source-ranges"

// copySourceRanges gives kube-proxy, which reads only the field, the ranges of the annotation that came
// before it. A field that the user has set wins. It reports whether s was out of date.
func (a Allocator) copySourceRanges(ctx context.Context, s *corev1.Service) (outdated bool, err error) {
	ranges := strings.Fields(strings.ReplaceAll(s.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey], ",", " "))
	copied := slices.ContainsFunc(s.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool { return entry.Manager == rangesManager })
	if slices.Equal(ranges, s.Spec.LoadBalancerSourceRanges) || len(s.Spec.LoadBalancerSourceRanges) > 0 && !copied {
		return false, nil
	}
	s.Spec.LoadBalancerSourceRanges = ranges
	if _, err := a.Client.CoreV1().Services(s.Namespace).Update(ctx, s, metav1.UpdateOptions{FieldManager: rangesManager}); !informercache.WrittenOrOvertaken(err) {
		return true, fmt.Errorf("setting the source ranges of the Service %s/%s: %w", s.Namespace, s.Name, err)
	}
	return true, nil
}
