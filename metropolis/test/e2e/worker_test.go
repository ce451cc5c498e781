package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/test/internal/cluster"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// worker is node-2, which joined through node-1, the only controller.
type worker struct{ *cluster.Cluster }

func TestWorker(t *testing.T) {
	w := worker{cluster.New(t)}
	w.Up(t, "--nodes 2")

	step(t, "its seeds serve when its address book is spoilt", w.spoilAddressBook)
	step(t, "only a cordon of an operation's is lifted", w.liftCordons)
	step(t, "a drain evicts once, and leaves a DaemonSet's pod", w.drain)
	step(t, "its taints return with the role, before any pod", w.keepTaints)
	step(t, "only a live node's pods are waited for", w.drainDead)
	step(t, "with no apiserver, only --force takes the role", w.drainWithoutAPI)
	step(t, "deleting it asks first, and drains", w.delete)
}

func (w worker) spoilAddressBook(t *testing.T) {
	path := w.Node(t, "node-2").Disk(storage.StateDir + "/address-book")
	first := w.Node(t, "node-1").Address.String()

	for _, spoilt := range []struct {
		name, complaint string
		spoil           func() error
	}{
		{"an empty list", "", func() error { return storage.Save(path, &storedv1.AddressBook{}) }},
		{"an empty file", "address-book is damaged", func() error { return os.Truncate(path, 0) }},
		{"a damaged file", "address-book is damaged", func() error { return os.WriteFile(path, []byte(strings.Repeat("\xa5", 99)), 0o600) }},
		{"a malformed address", "10.147.999", func() error {
			var book storedv1.AddressBook
			if err := storage.Load(path, &book); err != nil {
				return err
			}
			for _, member := range book.GetBackends().GetMembers() {
				member.Address = "10.147.999"
			}
			return storage.Save(path, &book)
		}},
	} {
		step(t, spoilt.name, func(t *testing.T) {
			record := w.Record(t, "node-2")
			w.Metroctl(t, "local kill node-2")
			must(t, spoilt.spoil())
			began := time.Now()
			w.Metroctl(t, "local start node-2")
			w.AwaitReturn(t, record)
			contains(t, logsSince(t, w.Cluster, began, "node-2 --severity warning"), spoilt.complaint)
			contains(t, logsSince(t, w.Cluster, began, "node-2 curatorproxy"), "seed "+first)

			var book storedv1.AddressBook
			must(t, storage.Load(path, &book))
			contains(t, book.String(), w.Record(t, "node-1").GetId(), first)
		})
	}
}

func cordoned(t *testing.T, c *cluster.Cluster, node string) bool {
	t.Helper()
	return c.Kubectl(t, "get node -o jsonpath={.spec.unschedulable}", node) == "true"
}

// leaveCordon leaves a Node as a leader that is deposed during a drain can.
func leaveCordon(t *testing.T, c *cluster.Cluster, node string) {
	t.Helper()
	c.Kubectl(t, "patch node", node, "--patch",
		`{"metadata": {"annotations": {"`+identity.CordonAnnotation+`": "true"}}, "spec": {"unschedulable": true}}`)
}

func (w worker) liftCordons(t *testing.T) {
	leaveCordon(t, w.Cluster, "node-2")
	w.Metroctl(t, "node add role kw node-2")
	cluster.Equal(t, "cordoned by an operation", cordoned(t, w.Cluster, "node-2"), false)

	w.RunPod(t, "guarded", "node-2")
	w.Kubectl(t, "create poddisruptionbudget guard --selector name=guarded --min-available 1")
	w.Kubectl(t, "cordon node-2")
	contains(t, w.Refusal(t, "node remove role kw node-2 --timeout 4s"), "pod default/guarded", "guard")
	contains(t, w.Warnings(t, "node add role kw node-2"), "stays cordoned")
	cluster.Equal(t, "cordoned by an operator", cordoned(t, w.Cluster, "node-2"), true)
	w.Kubectl(t, "delete poddisruptionbudget guard")
	w.Kubectl(t, "uncordon node-2")
}

// The ReplicaSet's pods name their node, and so come back to it in spite of a cordon.
const drainWorkloads = `
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: pinned}
spec:
  selector: {matchLabels: {app: pinned}}
  template:
    metadata: {labels: {app: pinned}}
    spec: {nodeName: node-2, containers: [{name: main, image: ` + cluster.DemoImage + `}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: daemon}
spec:
  selector: {matchLabels: {app: daemon}}
  template:
    metadata: {labels: {app: daemon}}
    spec:
      nodeSelector: {kubernetes.io/hostname: node-2}
      containers: [{name: main, image: ` + cluster.DemoImage + `}]
`

// evictions returns what the audit log says of them, since a Node that goes takes its other pods too.
func (w worker) evictions(t *testing.T, pods ...string) (lines string) {
	t.Helper()
	cluster.Eventually(t, "the audit log to have the evictions", func() error {
		lines = ""
		for line := range strings.Lines(w.Metroctl(t, "node logs node-1 roleserver.controller.audit")) {
			if strings.Contains(line, "pods/eviction") {
				lines += line
			}
		}
		return cluster.Contains(lines, pods...)
	})
	return lines
}

func (w worker) drain(t *testing.T) {
	workloads := cluster.File(t, "workloads.yaml", drainWorkloads)
	w.Kubectl(t, "apply --filename", workloads)
	pinned, daemon := w.AwaitPod(t, "app=pinned"), w.AwaitPod(t, "app=daemon")

	contains(t, w.Warnings(t, "node remove role kw node-2"), "pod default/guarded has no controller to replace it")
	evictions := w.evictions(t, pinned.Name)
	cluster.Equal(t, "the evictions of pinned pods", strings.Count(evictions, "pinned-"), strings.Count(evictions, pinned.Name))
	cluster.Equal(t, "the evictions of the DaemonSet's pod", strings.Count(evictions, daemon.Name), 0)

	w.Kubectl(t, "delete --filename", workloads)
	w.Metroctl(t, "node add role kw node-2")
}

func (w worker) keepTaints(t *testing.T) {
	taints := func() string { return w.Kubectl(t, "get node node-2 -o jsonpath={.spec.taints}") }
	w.Metroctl(t, "node taint node-2 dedicated=db:NoSchedule")
	contains(t, taints(), `"value":"db"`)
	const asKubelet = "annotate node node-2 --overwrite --as system:node:node-2 --as-group system:nodes "
	w.Kubectl(t, asKubelet+"example.com/own=yes")
	_, err := w.TryKubectl(asKubelet + "metropolis.local/taints=an-admins")
	contains(t, fmt.Sprint(err), "a kubelet may not change")
	w.Kubectl(t, "run unwelcome --image", cluster.DemoImage, "--overrides",
		`{"spec": {"terminationGracePeriodSeconds": 1, "nodeSelector": {"kubernetes.io/hostname": "node-2"}}}`)

	w.Metroctl(t, "node remove role kw node-2")
	w.Kubectl(t, "wait --for delete node/node-2 --timeout 1m")
	w.Metroctl(t, "node add role kw node-2")
	cluster.Eventually(t, "the Node to have only its own taint", func() error {
		return cluster.Contains(taints(), `[{"effect":"NoSchedule","key":"dedicated","value":"db"}]`)
	})
	cluster.Equal(t, "the node of a pod with no toleration", w.Kubectl(t, "get pod unwelcome -o jsonpath={.spec.nodeName}"), "")

	w.Metroctl(t, "node taint node-2 dedicated-")
	w.AwaitPod(t, "run=unwelcome")
	w.Kubectl(t, "delete pod unwelcome")
}

// stubbornPod ignores SIGTERM for an hour.
const stubbornPod = `
apiVersion: v1
kind: Pod
metadata: {name: stubborn, labels: {app: stubborn}}
spec:
  nodeName: node-2
  terminationGracePeriodSeconds: 3600
  containers: [{name: main, image: ` + cluster.DemoImage + `, lifecycle: {preStop: {sleep: {seconds: 3600}}}}]
`

func (w worker) drainDead(t *testing.T) {
	w.Kubectl(t, "apply --filename", cluster.File(t, "pod.yaml", stubbornPod))
	w.AwaitPod(t, "app=stubborn")
	contains(t, w.Refusal(t, "node remove role kw node-2 --timeout 4s"), "pod default/stubborn is stopping")

	// It still counts as healthy when the drain begins.
	dead := w.Record(t, "node-2")
	w.Metroctl(t, "local kill node-2")
	cluster.Equal(t, "the warnings", w.Warnings(t, "node remove role kw node-2"), "")
	w.Kubectl(t, "delete pod stubborn --force --ignore-not-found")
	w.Metroctl(t, "local start node-2")
	w.AwaitReturn(t, dead)
}

func (w worker) drainWithoutAPI(t *testing.T) {
	w.Metroctl(t, "node add role kw node-2")
	// The leader is on the same node, and calls by the node's address.
	controller := w.Node(t, "node-1")
	undo := dropAPIServerPackets(t, controller)
	controller.Nft(t, fmt.Sprintf("add rule inet fault incoming ip daddr %s tcp dport %d drop", controller.Address, ports.APIServer))
	contains(t, w.Refusal(t, "node remove role kw node-2 --timeout 15s"), "no apiserver is ready", "--force")
	contains(t, w.Warnings(t, "node remove role kw node-2 --force"), "not drained")
	undo()

	w.Metroctl(t, "node remove role kc node-1")
	contains(t, w.Refusal(t, "node remove role kw node-1"), "no node is a KubernetesController", "--force")
	w.Metroctl(t, "node remove role kw node-1 --force")
	w.Metroctl(t, "node add role kc node-1")
}

func (w worker) delete(t *testing.T) {
	w.Metroctl(t, "node add role kw node-2")
	pod := w.RunPod(t, "last", "node-2")
	contains(t, w.Refusal(t, "node delete node-2"), "This deletes node-2", "--yes")
	cluster.Equal(t, "cordoned", cordoned(t, w.Cluster, "node-2"), false)
	cluster.Equal(t, "the pod", w.AwaitPod(t, "name=last"), pod)

	w.Metroctl(t, "node delete node-2 --yes")
	w.evictions(t, "last")
}
