package dns

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/metropolis/internal/ports"
	pb "metropolis.local/proto/metropolis/v1"
)

// Charts name this Service as their resolver, or its usual address. It has no endpoints: each worker
// sends what is addressed to it to its own name server.
const (
	serviceName   = "kube-dns"
	redirectTable = "metropolis-dns"

	managerLabel, manager = "app.kubernetes.io/managed-by", "metropolis"
)

// atEachChange calls f with the Service, or with nil while there is none.
func atEachChange(ctx context.Context, client kubernetes.Interface, f func(*corev1.Service) error) error {
	var caches informercache.Group
	defer caches.Close()
	informer := coreinformers.NewFilteredServiceInformer(client, metav1.NamespaceSystem, 0, nil, func(o *metav1.ListOptions) {
		o.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, serviceName).String()
	})
	services, err := informercache.Follow[*corev1.Service](ctx, &caches, informer, nil)
	if err != nil {
		return err
	}
	return caches.Reconcile(ctx, func() error { return f(cmp.Or(services()...)) })
}

// keepService makes the Service whenever there is none, and never changes one that exists.
func keepService(ctx context.Context, c builtin.Controller, s *pb.ClusterSettings) error {
	create := func(address string) error {
		_, err := c.Client.CoreV1().Services(metav1.NamespaceSystem).Create(ctx, &corev1.Service{
			ObjectMeta: metav1.ObjectMeta{Name: serviceName, Labels: map[string]string{
				"k8s-app": serviceName, "kubernetes.io/cluster-service": "true", "kubernetes.io/name": "CoreDNS", managerLabel: manager,
			}},
			Spec: corev1.ServiceSpec{ClusterIP: address, Ports: []corev1.ServicePort{
				{Name: "dns", Protocol: corev1.ProtocolUDP, Port: ports.DNS}, {Name: "dns-tcp", Protocol: corev1.ProtocolTCP, Port: ports.DNS},
			}},
		}, metav1.CreateOptions{})
		return err
	}
	return atEachChange(ctx, c.Client, func(existing *corev1.Service) error {
		if existing != nil {
			return nil
		}
		tenth := config.ServiceIP(s, 10).String()
		err := create(tenth)
		// The address is also refused while it is being freed, or another controller is making the Service.
		if apierrors.IsInvalid(err) && takenByAnother(ctx, c.Client, tenth) {
			err = create("")
		}
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("making the Service %s: %w", serviceName, err)
		}
		return nil
	})
}

func takenByAnother(ctx context.Context, client kubernetes.Interface, address string) bool {
	holders, err := client.CoreV1().Services(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: "spec.clusterIP=" + address})
	return err == nil && len(holders.Items) > 0
}

// redirectService leaves its rules in the kernel, so they outlast the API and this process.
func redirectService(ctx context.Context, w builtin.Worker) error {
	api, err := w.API.Await(ctx, nil)
	if err != nil {
		return err
	}
	return atEachChange(ctx, api.Agent, func(service *corev1.Service) error {
		if service == nil {
			return nil // A controller is about to make it again.
		}
		address, err := netip.ParseAddr(service.Spec.ClusterIP)
		if err != nil || service.Labels[managerLabel] != manager || len(service.Spec.Selector) > 0 {
			return nft.Delete(redirectTable) // It is the user's own.
		}
		return nft.Redirect(ctx, redirectTable, "tcp, udp", netip.AddrPortFrom(address, ports.DNS), netip.AddrPortFrom(w.Gateway, ports.DNS))
	})
}
