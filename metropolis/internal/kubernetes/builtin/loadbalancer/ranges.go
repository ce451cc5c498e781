package loadbalancer

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

// rangesManager is recorded by Kubernetes for as long as the field holds what was copied to it.
const rangesManager = "metropolis-source-ranges"

// copySourceRanges gives kube-proxy, which reads only the field, the ranges of the annotation that came
// before it. A field that the user has set wins. It is never cleared, since the user may have moved the same
// ranges there. It reports whether s must wait to be shown an address.
func (a Allocator) copySourceRanges(ctx context.Context, s *corev1.Service) (wait bool, err error) {
	ranges, field := strings.Fields(strings.ReplaceAll(s.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey], ",", " ")), s.Spec.LoadBalancerSourceRanges
	copied := slices.ContainsFunc(s.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool { return entry.Manager == rangesManager })
	if len(ranges) == 0 || slices.Equal(ranges, field) || len(field) > 0 && !copied {
		return false, nil
	}
	s = s.DeepCopy()
	s.Spec.LoadBalancerSourceRanges = ranges
	_, err = a.Client.CoreV1().Services(s.Namespace).Update(ctx, s, metav1.UpdateOptions{FieldManager: rangesManager})
	switch {
	case informercache.WrittenOrOvertaken(err):
		return true, nil
	case apierrors.IsInvalid(err) || apierrors.IsForbidden(err) || apierrors.IsBadRequest(err):
		return len(field) == 0, a.report(ctx, s, "SourceRangesRefused", err)
	}
	return true, fmt.Errorf("setting the source ranges of the Service %s/%s: %w", s.Namespace, s.Name, err)
}
