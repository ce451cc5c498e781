package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"testing"

	"metropolis.local/metropolis/client/health"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/test/internal/cluster"
)

// kubernetesService is where pods find the API, with the default service range.
const kubernetesService = "10.224.0.1:443"

type move struct {
	*cluster.Cluster
	left, right cluster.Pod // on node-2 and node-3
	service     string      // the URL of a Service in front of right
}

func TestMovingTheControlPlane(t *testing.T) {
	m := &move{Cluster: cluster.New(t)}

	step(t, "three nodes start with one controller", m.up)
	step(t, "pods run on the other two", m.runPods)
	program := m.Client(t, m.Node(t, "node-1"))
	_, err := program.AllNodes(t.Context())
	must(t, err)
	checkLeft := undisturbed(t, m.Node(t, "node-2"), "metropolis-node", "containerd", "kubelet", "kube-proxy")
	checkRight := undisturbed(t, m.Node(t, "node-3"), "metropolis-node", "containerd", "kubelet", "kube-proxy")
	traffic := cluster.StartLoad(t, m.exchange)

	step(t, "pods reach the kubernetes Service", m.callAPIFromPods)
	step(t, "labels reach the Node", m.label)
	step(t, "a controller that is no worker reaches kubelets and pods", m.dropWorkerRole)
	step(t, "the control plane grows to three", m.grow)
	step(t, "the first node gives up every role", m.strip)
	step(t, "the first node is deleted", m.deleteFirst)
	step(t, "metroctl and the kubeconfig from the start still work", m.stillManaged)
	step(t, "a program that knew only the first curator finds the others, and judges the cluster", func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), m.Patience)
		defer cancel()
		survey, err := health.Take(ctx, program)
		must(t, err)
		if report := survey.Judge(); !report.Healthy || report.Nodes != 2 || len(program.Directory().Endpoints) != 2 {
			t.Errorf("it finds %+v, and knows %+v", report, program.Directory())
		}
	})
	step(t, "pods still reach the kubernetes Service", m.callAPIFromPods)

	tally := traffic.Finish(t)
	t.Logf("%d exchanges between pods; the longest gap was %.2f s", tally.Successes, tally.LongestGap.Seconds())
	step(t, "traffic never stopped", func(t *testing.T) { must(t, errors.Join(tally.Failures...)) })
	step(t, "no pod restarted", func(t *testing.T) {
		cluster.Equal(t, "the pod on node-2", m.AwaitPod(t, "name=left"), m.left)
		cluster.Equal(t, "the pod on node-3", m.AwaitPod(t, "name=right"), m.right)
		cluster.Equal(t, "the restarts", m.left.Restarts+m.right.Restarts, 0)
	})
	checkLeft()
	checkRight()
}

func (m *move) up(t *testing.T) {
	m.Up(t, "--nodes 3")
	m.AwaitMembers(t, "node-1")
	cluster.Equal(t, "the controllers", m.controllers(t), "NAME\nnode-1\n")
}

func (m *move) controllers(t *testing.T) string {
	return m.Metroctl(t, "node list --columns name --filter has(node.status.running.kubernetes_controller)")
}

func (m *move) runPods(t *testing.T) {
	m.left, m.right = m.RunPod(t, "left", "node-2"), m.RunPod(t, "right", "node-3")
	m.Kubectl(t, "expose pod right --port 80 --target-port 8080")
	m.service = "http://" + m.Kubectl(t, "get service right -o jsonpath={.spec.clusterIP}")
}

// exchange has each pod call the other, and one call through the Service too.
func (m *move) exchange() error {
	_, err := m.left.Process.Get(m.service)
	return errors.Join(err, m.left.Reach(m.right.Process), m.right.Reach(m.left.Process))
}

// callAPIFromPods uses only what a pod is given: its network, its token and its CA.
func (m *move) callAPIFromPods(t *testing.T) {
	const secrets = "/var/run/secrets/kubernetes.io/serviceaccount/"
	for _, pod := range []cluster.Pod{m.left, m.right} {
		read := func(file string) string { return m.Kubectl(t, "exec", pod.Name, "--", "cat", secrets+file) }
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(read("ca.crt")))
		transport := &http.Transport{DialContext: pod.Process.Dial, TLSClientConfig: &tls.Config{RootCAs: roots}}
		body, err := cluster.Fetch(transport, "https://"+kubernetesService+"/api", http.Header{"Authorization": {"Bearer " + read("token")}})
		must(t, err)
		contains(t, body, "APIVersions")
	}
}

func (m *move) label(t *testing.T) {
	inRack := func() string { return m.Kubectl(t, "get nodes --selector example.com/rack=r7 -o name") }
	m.Metroctl(t, "node label node-2 example.com/rack=r7")
	cluster.Equal(t, "the labelled Nodes", inRack(), "node/node-2\n")
	m.Metroctl(t, "node label node-2 example.com/rack-")
	cluster.Equal(t, "the labelled Nodes", inRack(), "")
}

func (m *move) dropWorkerRole(t *testing.T) {
	m.Metroctl(t, "node remove role kw node-1")
	runsOnly(t, m.Node(t, "node-1"), controlPlane()...)
	m.reachThroughAPIServer(t)
}

func (m *move) reachThroughAPIServer(t *testing.T) {
	contains(t, m.Kubectl(t, "logs left"), "serving HTTP")
	cluster.Equal(t, "the pod's host name", m.Kubectl(t, "exec right -- hostname"), "right\n")
	contains(t, m.Kubectl(t, "get --raw /api/v1/namespaces/default/services/right/proxy/hostname"), "right")
}

func (m *move) grow(t *testing.T) {
	contains(t, m.Warnings(t, "node add role cm,kc node-2"), "an odd number is better")
	m.Metroctl(t, "node add role cm,kc node-3")
	m.AwaitMembers(t, "node-1", "node-2", "node-3")
	cluster.Equal(t, "the controllers", m.controllers(t), "NAME\nnode-1\nnode-2\nnode-3\n")
}

func (m *move) strip(t *testing.T) {
	m.Metroctl(t, "node remove role cm,kc,kw node-1")
	m.AwaitMembers(t, "node-2", "node-3")
	first := m.Node(t, "node-1")
	runsOnly(t, first)
	awaitErasedEtcd(t, first)
}

func awaitErasedEtcd(t *testing.T, node cluster.Node) {
	t.Helper()
	cluster.Eventually(t, node.Name+" to erase etcd's data", func() error {
		left, err := filepath.Glob(node.Disk(storage.StateDir + "/etcd/*"))
		if len(left) > 0 {
			return fmt.Errorf("it has %s", left)
		}
		return err
	})
}

func (m *move) deleteFirst(t *testing.T) {
	m.Metroctl(t, "node delete node-1 --yes")
	m.Metroctl(t, "node delete node-1 --yes")
	m.Kubectl(t, "wait --for delete node/node-1 --timeout 1m")
	// Nothing that follows can lean on it.
	m.Metroctl(t, "local stop node-1")
}

func (m *move) stillManaged(t *testing.T) {
	cluster.Equal(t, "the nodes", m.Metroctl(t, "node list --columns name"), "NAME\nnode-2\nnode-3\n")
	cluster.Equal(t, "the Nodes", m.Kubectl(t, "get nodes -o name"), "node/node-2\nnode/node-3\n")
	m.reachThroughAPIServer(t)
	m.RunPod(t, "newcomer", "node-2")
}
