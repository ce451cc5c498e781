package loadbalancer

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

// An Allocator keeps the ledger and the Services' statuses.
//
// Every controller runs one. It reads the ledger, then the Services, and makes
// each write conditional on the version that it read.
type Allocator struct {
	Client    kubernetes.Interface
	Namespace string // where the ledger is
	Pools     []Pool
	// OwnPorts are those that this cluster's workers serve on their addresses, beyond the usual ones.
	OwnPorts []int32
	// NodeAddresses returns those of all the cluster's nodes. Kubernetes knows only the workers.
	NodeAddresses func() []netip.Addr
}

// Run allocates until ctx ends.
func (a Allocator) Run(ctx context.Context) error {
	m := &caches{client: a.Client}
	defer m.Close()
	if err := m.follow(ctx, a.Namespace); err != nil {
		return err
	}
	nodes := &nodeCache{caches: m}
	return m.Reconcile(ctx, func() error {
		if len(m.services()) == 0 && len(m.ledger()) == 0 {
			return nil
		}
		return a.reconcile(ctx, nodes)
	})
}

func (a Allocator) reconcile(ctx context.Context, nodes *nodeCache) error {
	if err := nodes.start(ctx); err != nil {
		return err
	}
	stored, services, err := a.read(ctx)
	if err != nil {
		return err
	}
	p := a.newPlan(stored.Data, services, append(nodes.addresses(), a.NodeAddresses()...))
	if excluded := nodes.excluded(); !maps.Equal(p.ledger, stored.Data) || excluded != stored.Annotations[excludedKey] {
		metav1.SetMetaDataAnnotation(&stored.ObjectMeta, excludedKey, excluded)
		if err := a.write(ctx, stored, p.ledger); err != nil {
			// A namespace that is gone will be back, and that is no change to the caches.
			if informercache.WrittenOrOvertaken(err) && !apierrors.IsNotFound(err) {
				return nil // Another controller's plan stands.
			}
			return err
		}
	}
	var errs []error
	for _, s := range services {
		if !ours(s) {
			continue
		}
		// No address is shown before its ranges are in place. That write brings another look.
		wait, err := a.copySourceRanges(ctx, s)
		if errs = append(errs, err); wait {
			continue
		}
		var addresses []netip.Addr
		if address, ok := p.ledger.address(s); ok {
			addresses = append(addresses, address)
		} else if refusal := p.refusals[s]; refusal != nil {
			errs = append(errs, a.report(ctx, s, "NoAddress", refusal))
		} else if addresses, err = nodes.serving(ctx, s); err != nil {
			return err
		}
		errs = append(errs, a.show(ctx, s, addresses))
	}
	return errors.Join(errs...)
}

// Withdraw takes back all that was given, to make room for another load balancer.
func (a Allocator) Withdraw(ctx context.Context) error {
	stored, services, err := a.read(ctx)
	if err != nil || stored.ResourceVersion == "" {
		return err
	}
	for _, s := range services {
		if stored.Data[string(s.UID)] == "" {
			continue
		}
		s.Status.LoadBalancer.Ingress = nil
		if _, err := a.Client.CoreV1().Services(s.Namespace).UpdateStatus(ctx, s, metav1.UpdateOptions{}); err != nil {
			return fmt.Errorf("clearing the status of the Service %s/%s: %w", s.Namespace, s.Name, err)
		}
	}
	return a.Client.CoreV1().ConfigMaps(a.Namespace).Delete(ctx, ledgerName, *metav1.NewRVDeletionPrecondition(stored.ResourceVersion))
}

// read returns the ledger, and Services that are no older than it.
func (a Allocator) read(ctx context.Context) (*corev1.ConfigMap, []*corev1.Service, error) {
	stored, err := a.Client.CoreV1().ConfigMaps(a.Namespace).Get(ctx, ledgerName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		stored = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: ledgerName}}
	} else if err != nil {
		return nil, nil, fmt.Errorf("reading the ConfigMap %s: %w", ledgerName, err)
	}
	list, err := a.Client.CoreV1().Services(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: ofOurType})
	if err != nil {
		return nil, nil, fmt.Errorf("listing Services: %w", err)
	}
	var services []*corev1.Service
	for i := range list.Items {
		services = append(services, &list.Items[i])
	}
	return stored, services, nil
}

func (a Allocator) write(ctx context.Context, stored *corev1.ConfigMap, next ledger) (err error) {
	stored.Data = next
	if configMaps := a.Client.CoreV1().ConfigMaps(a.Namespace); stored.ResourceVersion == "" {
		_, err = configMaps.Create(ctx, stored, metav1.CreateOptions{})
	} else {
		_, err = configMaps.Update(ctx, stored, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("writing the ConfigMap %s: %w", ledgerName, err)
	}
	return nil
}

// show puts addresses in a Service's status.
func (a Allocator) show(ctx context.Context, s *corev1.Service, addresses []netip.Addr) error {
	if slices.Equal(shown(s), addresses) {
		return nil
	}
	s.Status.LoadBalancer.Ingress = nil
	for _, address := range addresses {
		s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: address.String()})
	}
	if _, err := a.Client.CoreV1().Services(s.Namespace).UpdateStatus(ctx, s, metav1.UpdateOptions{}); !informercache.WrittenOrOvertaken(err) {
		return fmt.Errorf("writing the status of the Service %s/%s: %w", s.Namespace, s.Name, err)
	}
	return nil
}

// report says why a Service is not served as it asks. The Event's name follows from what
// it says, so it is said once by all controllers together.
func (a Allocator) report(ctx context.Context, s *corev1.Service, reason string, refusal error) error {
	now := metav1.Now()
	_, err := a.Client.CoreV1().Events(s.Namespace).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("%s.%.8x", s.Name, sha256.Sum256([]byte(string(s.UID)+refusal.Error())))},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: s.Namespace, Name: s.Name, UID: s.UID},
		Type:           corev1.EventTypeWarning,
		Reason:         reason,
		Message:        refusal.Error(),
		Source:         corev1.EventSource{Component: "load-balancer"},
		FirstTimestamp: now,
		LastTimestamp:  now,
		Count:          1,
	}, metav1.CreateOptions{})
	if !informercache.WrittenOrOvertaken(err) && !apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
		return fmt.Errorf("reporting on the Service %s/%s: %w", s.Namespace, s.Name, err)
	}
	return nil
}
