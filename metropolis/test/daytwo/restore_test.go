package daytwo

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"metropolis.local/metropolis/internal/backup"
	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

const restoreWorkloads = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      nodeSelector: {rack: a}
      containers: [{name: web, image: "` + cluster.DemoImage + `"}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      nodeSelector: {kubernetes.io/hostname: node-2}
      containers: [{name: agent, image: "` + cluster.DemoImage + `"}]
`

// restoreStory restores one backup twice: beside a surviving worker, and after every node is gone.
type restoreStory struct {
	*cluster.Cluster
	colleague *cluster.Cluster
	// files holds the backup and its key, by their names in the runbook.
	files    map[string]string
	survivor cluster.Pod
	// version is that of the last write before the latest disaster.
	version string
}

func TestRestore(t *testing.T) {
	s := &restoreStory{Cluster: cluster.New(t), colleague: cluster.New(t)}
	heir := cluster.New(t)
	step(t, "back up a cluster with workloads", s.backUp)
	step(t, "a cluster in use is not restored over", s.refuseInUse)
	step(t, "the only member is destroyed, and installed anew at another address", func(t *testing.T) { s.Rebootstrap(t, "node-1", "new") })
	step(t, "a truncated backup and a wrong key are refused", s.refuseBadInput)
	step(t, "the node and metroctl die as the restore commits", s.crash)
	step(t, "the same command finishes it, and the worker and the users rejoin", s.finish)
	step(t, "every node is destroyed, and the backup and its key bring the cluster back on another network", func(t *testing.T) { s.startOver(t, heir) })
}

func (s *restoreStory) backUp(t *testing.T) {
	s.Up(t, "--nodes 2")
	s.Metroctl(t, "node label node-1 rack=a")
	s.Kubectl(t, "apply --filename", cluster.File(t, "workloads.yaml", restoreWorkloads))
	s.Kubectl(t, "create secret generic kept --from-literal word=marmalade")
	s.AwaitPod(t, "app=web")
	s.survivor = s.AwaitPod(t, "app=agent")
	s.colleague.Metroctl(t, "context import", cluster.File(t, "invitation", s.Metroctl(t, "user add colleague --role viewer")))
	s.colleague.Metroctl(t, "node list")

	var saved struct {
		File    string
		KeyFile string `json:"key_file"`
	}
	must(t, json.Unmarshal([]byte(s.Metroctl(t, "cluster backup -o json", s.Path("prod.backup"))), &saved))
	s.files = map[string]string{"prod.backup": saved.File, "recovery.key": saved.KeyFile}
	s.writeWhatWillBeLost(t)
}

func (s *restoreStory) writeWhatWillBeLost(t *testing.T) {
	s.version = s.Kubectl(t, "create configmap lost -o jsonpath={.metadata.resourceVersion}")
}

func (s *restoreStory) refuseInUse(t *testing.T) {
	contains(t, s.Refusal(t, "cluster restore --yes", s.files["prod.backup"]), "freshly bootstrapped")
}

func (s *restoreStory) refuseBadInput(t *testing.T) {
	before := s.Record(t, "node-1")
	whole, err := os.ReadFile(s.files["prod.backup"])
	must(t, err)
	for _, size := range []int{0, len(whole) / 2, len(whole) - 1} {
		contains(t, s.Refusal(t, "cluster restore --yes", cluster.File(t, "cut", string(whole[:size]))), "nothing was changed", "truncated")
	}
	other, err := backup.NewKey()
	must(t, err)
	contains(t, s.Refusal(t, "cluster restore --yes", s.files["prod.backup"], "--key", cluster.File(t, "key", string(other.Text("other")))),
		"nothing was changed", "wrong recovery key")
	contains(t, s.Refusal(t, "cluster restore", s.files["prod.backup"]), "It has a node-1 too", "nothing was changed")

	cluster.Equal(t, "the node's boot", s.Record(t, "node-1").GetStatus().GetBootId(), before.GetStatus().GetBootId())
	if left, _ := filepath.Glob(s.Node(t, "node-1").Disk("/state/rebuil*")); left != nil {
		t.Fatalf("the node still holds %v", left)
	}
}

func (s *restoreStory) crash(t *testing.T) {
	node := s.Node(t, "node-1")
	identity, err := os.ReadFile(node.Disk("/state/identity"))
	must(t, err)
	restore := s.MetroctlCommand(t.Context(), "cluster restore --yes", s.files["prod.backup"])
	must(t, restore.Start())
	cluster.Eventually(t, "the commit", func() error {
		_, err := os.Stat(node.Disk("/state/rebuilt"))
		if now, _ := os.ReadFile(node.Disk("/state/identity")); string(now) != string(identity) {
			return nil // The node was quicker than this test, and dies a step later.
		}
		return err
	})
	must(t, restore.Process.Kill())
	_ = restore.Wait() // It was killed.
	s.Metroctl(t, "local kill --name local node-1")
	s.Metroctl(t, "local start --name local --no-wait node-1")
}

func (s *restoreStory) finish(t *testing.T) {
	said := s.Warnings(t, "cluster restore --yes", s.files["prod.backup"])
	contains(t, said, "admin owner-2")
	contains(t, s.Warnings(t, "cluster restore --yes", s.files["prod.backup"]), "nothing is changed")
	contains(t, s.Metroctl(t, "user list"), "owner-2", "colleague")
	contains(t, s.Metroctl(t, "cluster events"), "restored from a backup")

	s.AwaitRecord(t, "node-2", "rejoin", func(n *pb.Node) bool { return n.GetHealth() == pb.Health_HEALTH_HEALTHY })
	contains(t, s.colleague.Metroctl(t, "cluster status --timeout 1m"), s.Node(t, "node-1").Address.String())
	// The first owner's kubeconfig is as it was.
	s.checkWorkloads(t)
	cluster.Equal(t, "the surviving pod", s.AwaitPod(t, "app=agent"), s.survivor)
	s.writeWhatWillBeLost(t)
}

func (s *restoreStory) startOver(t *testing.T, heir *cluster.Cluster) {
	old := s.Node(t, "node-1").Address
	s.Metroctl(t, "local kill --name local node-1 node-2")
	heir.Up(t, "") // The old network is still taken, so this is on another.
	s.Metroctl(t, "local down --yes --name local")
	s.Cluster = heir
	if same, _ := old.Prefix(24); same.Contains(s.Node(t, "node-1").Address) {
		t.Fatalf("the new node is on the old network, %s", same)
	}

	s.Runbook(t, "recover.md", "Every member is lost", s.files)
	s.LoadKubeconfig(t)
	// It dials the backup's old addresses, and from this namespace there is no route to them.
	report, _ := s.TryMetroctl("cluster health") // A node that is gone fails it.
	contains(t, report, "node-2", "network is unreachable")
	s.Runbook(t, "recover.md", "Delete what is gone for good", map[string]string{"node-3": "node-2"})
	s.Metroctl(t, "local add-node")
	s.Runbook(t, "recover.md", "Add the new machines", map[string]string{"node-3": "node-2"})
	s.checkWorkloads(t)
}

func (s *restoreStory) checkWorkloads(t *testing.T) {
	web, agent := s.AwaitPod(t, "app=web"), s.AwaitPod(t, "app=agent")
	cluster.Eventually(t, "the pods to reach each other", func() error { return web.Reach(agent.Process) })
	cluster.Equal(t, "the secret", s.Kubectl(t, "get secret kept -o go-template={{.data.word|base64decode}}"), "marmalade")
	cluster.Equal(t, "what came after the backup", s.Kubectl(t, "get configmap lost --ignore-not-found"), "")

	// A watcher that resumed here would go on believing in what was lost.
	cluster.Eventually(t, "a watch from before the restore to be told to list again", func() error {
		resumed, err := s.Kubernetes().CoreV1().ConfigMaps(corev1.NamespaceDefault).Watch(t.Context(), metav1.ListOptions{ResourceVersion: s.version})
		if err != nil {
			return err
		}
		defer resumed.Stop()
		select {
		case e := <-resumed.ResultChan():
			if e.Type != watch.Error || !apierrors.IsResourceExpired(apierrors.FromObject(e.Object)) {
				return fmt.Errorf("it got %v", e)
			}
			return nil
		case <-time.After(time.Second):
			return errors.New("it goes on")
		}
	})
}
