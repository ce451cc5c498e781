package loadbalancer

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func sharer(name, key, wanted string, port int32) *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), Annotations: map[string]string{"metallb.io/allow-shared-ip": key, "metallb.io/loadBalancerIPs": wanted}},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeLoadBalancer, Ports: []corev1.ServicePort{{Port: port, Protocol: corev1.ProtocolTCP}}},
	}
}

func TestWhoMayShare(t *testing.T) {
	const address = "10.0.0.5"
	local := sharer("b", "k", address, 443)
	local.Spec.ExternalTrafficPolicy, local.Spec.Selector = corev1.ServiceExternalTrafficPolicyLocal, map[string]string{"app": "b"}
	for second, want := range map[*corev1.Service]error{
		sharer("b", "k", "2001:db8::1, "+address, 443): nil,
		sharer("b", "k", "", 443):                      nil,
		sharer("b", "k", address, 80):                  errSamePort,
		sharer("b", "other", address, 443):             errNotShared,
		sharer("b", "", address, 443):                  errNotShared,
		local:                                          errOtherPods,
	} {
		p := Allocator{Pools: []Pool{pool("10.0.0.1", "10.0.0.9")}}.newPlan(nil, []*corev1.Service{sharer("a", "k", address, 80), second}, nil)
		if !errors.Is(p.refusals[second], want) || (p.ledger["b"] == address) != (want == nil) {
			t.Errorf("%v: got %v and %v, want %v", second.Annotations, p.ledger, p.refusals[second], want)
		}
	}
}

func TestAnAnnotationThatCannotBeMetTakesNoAddressAway(t *testing.T) {
	p := Allocator{Pools: []Pool{pool("10.0.0.1", "10.0.0.9")}}.newPlan(ledger{"a": "10.0.0.1"}, []*corev1.Service{sharer("a", "", "192.0.2.1", 80)}, nil)
	if p.ledger["a"] != "10.0.0.1" {
		t.Errorf("the ledger is %v", p.ledger)
	}
}

func TestTheServiceThatStopsSharingLeaves(t *testing.T) {
	services := []*corev1.Service{sharer("a", "", "", 80), sharer("b", "k", "", 443)}
	if p := (Allocator{Pools: []Pool{pool("10.0.0.1", "10.0.0.9")}}).newPlan(ledger{"a": "10.0.0.1", "b": "10.0.0.1"}, services, nil); p.ledger["b"] != "10.0.0.1" || p.ledger["a"] != "10.0.0.2" {
		t.Errorf("the ledger is %v", p.ledger)
	}
}

// Whatever users edit, no port of an address leads to two Services, and the plan comes to rest.
func TestSharingNeverGivesAPortTwice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	a, services, given := Allocator{Pools: []Pool{pool("10.0.0.1", "10.0.0.3")}}, make([]*corev1.Service, 6), ledger{}
	for range 2000 {
		i := random.IntN(len(services))
		edited := sharer(fmt.Sprint(i), []string{"", "x", "y"}[random.IntN(3)], []string{"", "10.0.0.1", "10.0.0.2"}[random.IntN(3)], random.Int32N(3))
		if services[i] != nil {
			edited.Status = services[i].Status
		}
		services[i] = edited
		present := slices.DeleteFunc(slices.Clone(services), func(s *corev1.Service) bool { return s == nil })
		for round, before := 0, ""; before != fmt.Sprint(given); round++ {
			if before = fmt.Sprint(given); round > 2*len(services) {
				t.Fatalf("the ledger keeps changing: %v", given)
			}
			given = a.newPlan(given, present, nil).ledger
			users := map[netip.Addr][]*corev1.Service{}
			for _, s := range present {
				s.Status.LoadBalancer.Ingress = nil
				if address, ok := given.address(s); ok {
					s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: address.String()}}
					for _, other := range users[address] {
						if sharingKey(s) == "" || sharingKey(s) != sharingKey(other) || s.Spec.Ports[0] == other.Spec.Ports[0] {
							t.Fatalf("%s and %s both have %s", s.Name, other.Name, address)
						}
					}
					users[address] = append(users[address], s)
				}
			}
		}
	}
}
