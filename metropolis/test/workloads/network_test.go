package workloads

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/test/internal/cluster"
)

// networkPod takes a name, a node, a role, and more of its container.
const networkPod = `---
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, labels: {story: network, name: %[1]s, role: %[3]s}}
spec:
  nodeSelector: {kubernetes.io/hostname: %[2]s}
  containers:
    - name: web
      image: ` + cluster.DemoImage + `
      readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1}
      %[4]s
`

// networkService takes a name, and more of its spec.
const networkService = `---
apiVersion: v1
kind: Service
metadata: {name: %s, labels: {story: network}}
spec: {ports: [{port: 80, targetPort: 8080}], %s}
`

const networkPolicies = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: server, labels: {story: network}}
spec:
  podSelector: {matchLabels: {role: server}}
  ingress: [{from: [{podSelector: {matchLabels: {role: friend}}}], ports: [{port: http}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: confined, labels: {story: network}}
spec:
  podSelector: {matchLabels: {role: confined}}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{podSelector: {matchLabels: {role: friend}}}]
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]
      ports: [{port: 53, protocol: UDP}]
`

type networkStory struct {
	*cluster.Cluster
	server, friend, stranger cluster.Pod // on node-2, node-3 and node-2
}

func testNetwork(t *testing.T, c *cluster.Cluster) {
	s := &networkStory{Cluster: c}
	s.apply(t, fmt.Sprintf(networkPod, "server", "node-2", "server", "ports: [{name: http, containerPort: 8080, hostPort: 8088}]")+
		fmt.Sprintf(networkPod, "friend", "node-3", "friend", "")+
		fmt.Sprintf(networkPod, "stranger", "node-2", "stranger", "")+
		fmt.Sprintf(networkService, "server", "type: LoadBalancer, selector: {role: server}"))
	defer s.Kubectl(t, "delete pods,services,networkpolicies --selector story=network")
	s.server, s.friend, s.stranger = s.AwaitPod(t, "name=server"), s.AwaitPod(t, "name=friend"), s.AwaitPod(t, "name=stranger")
	t.Run("services", s.services)
	t.Run("policy", s.policy)
	t.Run("load balancer", s.loadBalancer)
}

func (s *networkStory) apply(t *testing.T, manifest string) {
	s.Kubectl(t, "apply --filename", cluster.File(t, "network.yaml", manifest))
}

// field waits for an object to have a field, and returns it.
func (s *networkStory) field(t *testing.T, object, path string) string {
	s.Kubectl(t, "wait --timeout 2m", object, "--for", "jsonpath={"+path+"}")
	return s.Kubectl(t, "get", object, "--output", "jsonpath={"+path+"}")
}

type dialer = func(ctx context.Context, network, address string) (net.Conn, error)

// fromOutside dials from the host, which is on the nodes' link.
func fromOutside(ctx context.Context, network, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, address)
}

func connect(dial dialer, address string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	conn, err := dial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return conn.Close()
}

func awaitOpen(t *testing.T, who string, dial dialer, address string) {
	t.Helper()
	cluster.Eventually(t, who+" to reach "+address, func() error { return connect(dial, address) })
}

// dropped returns nil if a connection gets no answer at all.
func dropped(dial dialer, address string) error {
	var failure net.Error
	if err := connect(dial, address); !errors.As(err, &failure) || !failure.Timeout() {
		return errors.Join(fmt.Errorf("%s answers", address), err)
	}
	return nil
}

func (s *networkStory) services(t *testing.T) {
	nodePort := s.field(t, "service/server", ".spec.ports[0].nodePort")
	addresses := []string{
		s.field(t, "service/server", ".status.loadBalancer.ingress[0].ip") + ":80",
		s.Node(t, "node-2").Address.String() + ":8088",
		s.Node(t, "node-2").Address.String() + ":" + nodePort,
		s.Node(t, "node-3").Address.String() + ":" + nodePort,
	}
	for _, address := range addresses {
		awaitOpen(t, "the host", fromOutside, address)
	}
	for _, address := range append(addresses, s.field(t, "service/server", ".spec.clusterIP")+":80") {
		awaitOpen(t, "the server itself", s.server.Process.Dial, address)
		awaitOpen(t, "a pod beside it", s.stranger.Process.Dial, address)
		awaitOpen(t, "a pod elsewhere", s.friend.Process.Dial, address)
		awaitOpen(t, "its node", s.Node(t, "node-2").Init().Dial, address)
	}
}

func (s *networkStory) policy(t *testing.T) {
	node, direct, service := s.Node(t, "node-2"), s.server.IP+":8080", s.field(t, "service/server", ".spec.clusterIP")+":80"
	s.apply(t, networkPolicies)
	cluster.Eventually(t, "the policy to apply", func() error { return dropped(s.stranger.Process.Dial, direct) })
	awaitOpen(t, "the friend", s.friend.Process.Dial, direct)
	awaitOpen(t, "the friend", s.friend.Process.Dial, service)
	awaitOpen(t, "the server itself", s.server.Process.Dial, service)
	cluster.Must(t, dropped(s.stranger.Process.Dial, service))
	cluster.Must(t, dropped(fromOutside, node.Address.String()+":8088"))

	// This pod tries what it may not before all else. It turns Ready though nothing may reach it.
	script := fmt.Sprintf("nc -w 1 %s 8080 || echo refused; wget -qO- %s:8080/hostname; nslookup server.default.svc.cluster.local; exec demo", s.stranger.IP, s.friend.IP)
	s.apply(t, fmt.Sprintf(networkPod, "confined", "node-2", "confined", fmt.Sprintf("args: [sh, -c, %q]", script)))
	s.AwaitPod(t, "name=confined")
	cluster.Must(t, cluster.Contains(s.Kubectl(t, "logs confined"), "refused", "friend", strings.TrimSuffix(service, ":80")))

	// The worker starts again, and finds no API.
	undo := s.Node(t, "node-1").Drop(t, "ip saddr "+node.Address.String()+" tcp dport 6443")
	node.Process(t, "metropolis-node").Signal(t, unix.SIGKILL)
	for range 3 {
		cluster.Must(t, dropped(s.stranger.Process.Dial, direct))
	}
	awaitOpen(t, "the friend", s.friend.Process.Dial, direct)
	undo()
	s.Kubectl(t, "label --overwrite pod stranger role=friend")
	awaitOpen(t, "a new friend", s.stranger.Process.Dial, direct)

	s.Kubectl(t, "delete networkpolicies --selector story=network")
	cluster.Eventually(t, "the rules to go", func() error {
		if strings.Contains(node.Nft(t, "list tables"), "metropolis-policy") {
			return errors.New("the table is still there")
		}
		return nil
	})
}

func (s *networkStory) loadBalancer(t *testing.T) {
	const local = "type: LoadBalancer, externalTrafficPolicy: Local, loadBalancerIP: 10.147.100.209, selector: {role: friend}"
	awaitHolder := func(want string) {
		t.Helper()
		cluster.Eventually(t, want+" to hold the address", func() error {
			_, err := holderOf(t, s.Cluster, "10.147.100.209", want)
			return err
		})
	}
	s.Kubectl(t, "label --overwrite pod stranger role=stranger")
	s.apply(t, fmt.Sprintf(networkService, "local", local))
	awaitHolder("node-3")

	s.apply(t, fmt.Sprintf(networkService, "rival", local))
	cluster.Eventually(t, "an Event", func() error {
		return cluster.Contains(s.Kubectl(t, "events --for service/rival"), "10.147.100.209 is in use")
	})

	// The address follows the endpoints.
	s.Kubectl(t, "label --overwrite pod stranger role=friend")
	s.Kubectl(t, "label --overwrite pod friend role=stranger")
	awaitHolder("node-2")
}
