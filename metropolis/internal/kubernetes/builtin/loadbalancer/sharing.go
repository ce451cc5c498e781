package loadbalancer

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// None of these names the other Service, which may be in a namespace that the reader cannot see.
var (
	errNodeAddress = errors.New("it is a node's")
	errNotShared   = errors.New("to share it, each of its Services needs the same annotation metallb.io/allow-shared-ip")
	errSamePort    = errors.New("another of its Services has one of these ports")
	errOtherPods   = errors.New("under externalTrafficPolicy: Local, Services that share it must select the same pods")
)

// annotation returns one of MetalLB's, under its present or its former prefix.
func annotation(s *corev1.Service, name string) string {
	return strings.TrimSpace(cmp.Or(s.Annotations["metallb.io/"+name], s.Annotations["metallb.universe.tf/"+name]))
}

func sharingKey(s *corev1.Service) string { return annotation(s, "allow-shared-ip") }

// requested returns the address that a Service asks for, if any. The annotation may list one of each family.
func requested(s *corev1.Service) string {
	listed := strings.Split(annotation(s, "loadBalancerIPs"), ",")
	ipv4 := max(0, slices.IndexFunc(listed, func(text string) bool { return !strings.Contains(text, ":") }))
	return cmp.Or(s.Spec.LoadBalancerIP, strings.TrimSpace(listed[ipv4]))
}

func isLocal(s *corev1.Service) bool {
	return s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
}

// conflict says why s cannot be on one address with the others.
func conflict(s *corev1.Service, others []*corev1.Service) error {
	for _, other := range others {
		samePort := func(a corev1.ServicePort) bool {
			return slices.ContainsFunc(other.Spec.Ports, func(b corev1.ServicePort) bool { return a.Port == b.Port && a.Protocol == b.Protocol })
		}
		switch {
		case !ours(other) || sharingKey(s) == "" || sharingKey(s) != sharingKey(other):
			return errNotShared
		case slices.ContainsFunc(s.Spec.Ports, samePort):
			return errSamePort
		case (isLocal(s) || isLocal(other)) && (s.Namespace != other.Namespace || !maps.Equal(s.Spec.Selector, other.Spec.Selector)):
			return errOtherPods // One worker holds the address, and it must have a pod of each.
		}
	}
	return nil
}
