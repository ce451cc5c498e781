package workloads

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/test/internal/cluster"
)

// What the manual promises.
const (
	addressFailover = 3 * time.Second
	deadWorker      = 10 * time.Second
)

const (
	// Any worker may hold the first of these. The second goes only to node-2 or node-3, and to the holder's own pod.
	anywhereAddress, localAddress = "10.147.100.207", "10.147.100.208"

	trafficObjects = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: front, labels: {story: traffic}}
spec:
  replicas: 2
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      terminationGracePeriodSeconds: 2
      affinity:
        nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [node-1]}]}]}}
        podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: front}}}]}
      containers:
        - name: web
          image: ` + cluster.DemoImage + `
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
          lifecycle: {preStop: {exec: {command: [sh, -c, "echo stopped >/hooks/preStop"]}}}
          volumeMounts: [{name: hooks, mountPath: /hooks}]
      volumes: [{name: hooks, hostPath: {path: /var/hooks, type: DirectoryOrCreate}}]
---
apiVersion: v1
kind: Service
metadata: {name: anywhere, labels: {story: traffic}}
spec: {type: LoadBalancer, loadBalancerIP: ` + anywhereAddress + `, selector: {app: front}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: near, labels: {story: traffic}}
spec: {type: LoadBalancer, loadBalancerIP: ` + localAddress + `, externalTrafficPolicy: Local, selector: {app: front}, ports: [{port: 80, targetPort: 8080}]}
`

	deadWebhook = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: dead}
webhooks:
  - name: dead.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig: {service: {namespace: default, name: gone}}
    rules: [{apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: ["*"], resources: ["*"]}]
    matchConditions: [{name: address, expression: "request.name.contains('address') || request.name == 'probe'"}]
`
)

type trafficStory struct{ *cluster.Cluster }

func testTraffic(t *testing.T, c *cluster.Cluster) {
	s := trafficStory{c}
	s.Kubectl(t, "apply --filename", cluster.File(t, "traffic.yaml", trafficObjects))
	defer s.Kubectl(t, "delete deployments,services --selector story=traffic")
	s.awaitBothPods(t)
	cluster.Step(t, "only the Service's ports answer", s.otherPorts)
	cluster.Step(t, "a dead webhook moves no address", s.deadWebhook)
	cluster.Step(t, "with no control plane", s.noControlPlane)
	cluster.Step(t, "a worker shuts down", s.shutDown)
	cluster.Step(t, "a worker dies", s.die)
}

func (s trafficStory) awaitBothPods(t *testing.T) {
	t.Helper()
	cluster.Eventually(t, "a pod on each of two workers to be served by every node", func() error {
		nodes := s.Kubectl(t, "get endpointslices --selector kubernetes.io/service-name=anywhere --output", "go-template={{range .items}}{{range .endpoints}}{{if .conditions.ready}}{{.nodeName}} {{end}}{{end}}{{end}}")
		for _, name := range []string{"node-1", "node-2", "node-3"} {
			if rules := s.Node(t, name).Nft(t, "list ruleset"); !strings.Contains(rules, localAddress) || !strings.Contains(rules, anywhereAddress) {
				return fmt.Errorf("%s lacks the Services' rules", name)
			}
		}
		return errors.Join(cluster.Contains(nodes, "node-2", "node-3"), newClient(anywhereAddress)(), newClient(localAddress)())
	})
}

// oldClient connects as one that believes its ARP entry, and so needs to be told of a new holder.
func oldClient(address string) func() error {
	return func() error { return connect(fromOutside, ports.On(address, 80)) }
}

// newClient connects as one that has to ask who holds the address.
func newClient(address string) func() error {
	return func() error {
		if err := cluster.ForgetHolder(address); err != nil {
			return err
		}
		return oldClient(address)()
	}
}

// holderOf asks the link who holds an address, which must have a Service on port 80.
func holderOf(t *testing.T, c *cluster.Cluster, address string, among ...string) (string, error) {
	if err := newClient(address)(); err != nil {
		return "", err
	}
	return c.Holder(t, address, among...)
}

// holderAndOther returns the holder of the local address, and the worker that would take over.
func (s trafficStory) holderAndOther(t *testing.T) (holder, other cluster.Node) {
	t.Helper()
	name, err := holderOf(t, s.Cluster, localAddress, "node-2", "node-3")
	cluster.Must(t, err)
	return s.Node(t, name), s.Node(t, map[string]string{"node-2": "node-3", "node-3": "node-2"}[name])
}

// noneFails runs f under the load of both kinds of client.
func noneFails(t *testing.T, f func()) {
	t.Helper()
	loads := []*cluster.Load{cluster.StartLoad(t, newClient(anywhereAddress)), cluster.StartLoad(t, oldClient(localAddress))}
	f()
	for _, load := range loads {
		cluster.Must(t, errors.Join(load.Finish(t).Failures...))
	}
}

// lastFailure returns when the last connection began that was not made at once, before so many in a row were.
func lastFailure(t *testing.T, address string, inARow int, forget bool) (last time.Time) {
	t.Helper()
	for began, good := time.Now(), 0; good < inARow; good++ {
		if forget {
			cluster.Must(t, cluster.ForgetHolder(address))
		}
		attempt := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		conn, err := fromOutside(ctx, "tcp", ports.On(address, 80))
		if cancel(); err == nil {
			cluster.Must(t, conn.Close())
		} else if last, good = attempt, -1; time.Since(began) > 2*time.Minute {
			t.Fatalf("%s has not come back: %v", address, err)
		}
	}
	return last
}

func within(t *testing.T, what string, took, promised time.Duration) {
	t.Helper()
	if t.Logf("%s took %s", what, max(0, took).Round(100*time.Millisecond)); took > promised {
		t.Errorf("that is above %s", promised)
	}
}

func (s trafficStory) otherPorts(t *testing.T) {
	for _, port := range []int{ports.Management, ports.Metrics} {
		if address := ports.On(localAddress, port); connect(fromOutside, address) == nil {
			t.Errorf("%s answers", address)
		}
	}
	cluster.Equal(t, "the Leases that addresses need", s.Kubectl(t, "get leases --namespace metropolis-network --output name"), "")
}

func (s trafficStory) deadWebhook(t *testing.T) {
	s.Kubectl(t, "apply --filename", cluster.File(t, "webhook.yaml", deadWebhook))
	defer s.Kubectl(t, "delete validatingwebhookconfiguration dead")
	probe := cluster.File(t, "lease.yaml", "{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: probe}}")
	cluster.Eventually(t, "the webhook to refuse writes", func() error {
		_, err := s.TryKubectl("create --dry-run=server --filename", probe)
		return cluster.Contains(fmt.Sprint(err), "dead.example.com")
	})
	noneFails(t, func() { s.awaitRenewal(t, "kube-system", "metropolis-api-address") })
}

func (s trafficStory) awaitRenewal(t *testing.T, namespace, lease string) {
	t.Helper()
	renewed := func() string {
		return s.Kubectl(t, "get lease --output jsonpath={.spec.renewTime} --namespace", namespace, lease)
	}
	before := renewed()
	cluster.Eventually(t, "the Lease "+lease+" to be renewed", func() error {
		if renewed() == before {
			return errors.New("it is as it was")
		}
		return nil
	})
}

func (s trafficStory) noControlPlane(t *testing.T) {
	holder, other := s.holderAndOther(t)
	workers := fmt.Sprintf("ip saddr { %s, %s }", holder.Address, other.Address)
	undo := s.Node(t, "node-1").Drop(t, fmt.Sprintf("%s tcp dport { %d, %d }", workers, ports.APIServer, ports.Curator))
	defer undo()
	// The kubelet cannot, so this is the leader's doing.
	noneFails(t, func() { s.awaitRenewal(t, "kube-node-lease", holder.Name) })
	s.awaitBothPods(t)

	holder.Process(t, "metropolis-node").Signal(t, unix.SIGSTOP)
	frozen := time.Now()
	within(t, "replacing a frozen holder", lastFailure(t, localAddress, 3, true).Sub(frozen), addressFailover)
	if now, _ := s.holderAndOther(t); now.Name != other.Name {
		t.Fatal("the frozen holder still answers")
	}

	holder.Process(t, "metropolis-node").Signal(t, unix.SIGKILL)
	pod := func(n cluster.Node) netip.Addr {
		return netip.MustParseAddr(s.Kubectl(t, "get pods --selector app=front --output jsonpath={..status.podIP} --field-selector", "spec.nodeName="+n.Name))
	}
	awaitOpen(t, "the restarted worker", holder.Init().Dial, ports.On(pod(other).String(), 8080))
	gateway := netip.PrefixFrom(pod(holder), 24).Masked().Addr().Next()
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return holder.Init().Dial(ctx, network, ports.On(gateway.String(), ports.DNS))
	}}
	cluster.Eventually(t, "its DNS to answer", func() error {
		_, err := resolver.LookupNetIP(t.Context(), "ip4", "anywhere.default.svc.cluster.local.")
		return err
	})

	// It knows the addresses too.
	other.Process(t, "metropolis-node").Signal(t, unix.SIGSTOP)
	defer other.Process(t, "metropolis-node").Signal(t, unix.SIGCONT)
	cluster.Eventually(t, "the restarted worker to take over", func() error {
		_, err := holderOf(t, s.Cluster, localAddress, holder.Name)
		return err
	})
}

// awaitWorkers returns once both workers have their API back.
func (s trafficStory) awaitWorkers(t *testing.T) {
	t.Helper()
	// Connections that were silent for long take their time, so the proof is a change that gets through.
	address := s.Kubectl(t, "create service clusterip news --tcp 80 --output jsonpath={.spec.clusterIP}")
	defer s.Kubectl(t, "delete service news")
	for _, name := range []string{"node-2", "node-3"} {
		cluster.Eventually(t, name+" to hear of a new Service", func() error {
			return cluster.Contains(s.Node(t, name).Nft(t, "list table ip kube-proxy"), address)
		})
	}
	s.awaitBothPods(t)
}

func (s trafficStory) shutDown(t *testing.T) {
	s.awaitWorkers(t)
	holder, _ := s.holderAndOther(t)
	before := s.Record(t, holder.Name)
	noneFails(t, func() { s.Metroctl(t, "local stop", holder.Name) })
	if _, err := os.Stat(holder.Disk("/var/hooks/preStop")); err != nil {
		t.Errorf("preStop has not run: %v", err)
	}
	cluster.Equal(t, "its pods", s.Kubectl(t, "get pods --selector app=front --output name --field-selector", "spec.nodeName="+holder.Name), "")
	s.Metroctl(t, "local start", holder.Name)
	s.AwaitReturn(t, before)
	s.awaitBothPods(t)
}

func (s trafficStory) die(t *testing.T) {
	holder, _ := s.holderAndOther(t)
	before := s.Record(t, holder.Name)
	s.Metroctl(t, "local kill", holder.Name)
	killed := time.Now()
	within(t, "replacing a dead holder", lastFailure(t, localAddress, 3, false).Sub(killed), addressFailover)
	// Until then every second connection fails.
	within(t, "taking its pod out", lastFailure(t, anywhereAddress, 30, false).Sub(killed), deadWorker)
	s.Metroctl(t, "local start", holder.Name)
	s.AwaitReturn(t, before)
}
