package daytwo

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/version"
	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// updatePatience bounds a command that reboots every node in turn.
const updatePatience = 10 * time.Minute

type updating struct {
	*cluster.Cluster
	publisher *cluster.Publisher
	nodes     []string
	first     string // the version that make gave
	next      string // the path of a good bundle
}

func newUpdating(t *testing.T, nodes ...string) *updating {
	c := cluster.New(t)
	c.Patience = updatePatience
	return &updating{Cluster: c, publisher: c.NewPublisher(t), nodes: nodes}
}

func (u *updating) up(t *testing.T, flags string) {
	u.Up(t, flags+" --config "+cluster.File(t, "cluster.yaml", u.publisher.Settings()))
	u.first = u.Record(t, "node-1").GetStatus().GetVersion()
	// Until then the members are not fit to update.
	for _, name := range u.nodes {
		u.AwaitRecord(t, name, "settle", func(n *pb.Node) bool { return n.GetStatus().GetSettings().GetRunning() })
	}
}

// TestUpdate has three controllers and a fourth node. All are workers.
func TestUpdate(t *testing.T) {
	u := newUpdating(t, "node-1", "node-2", "node-3", "node-4")
	step(t, "a cluster runs a replicated Service", func(t *testing.T) {
		u.up(t, "--nodes 4 --controllers 3")
		u.RunReplicatedService(t)
		// A new minor version of etcd, by its own account, so that the last member holds its roles back.
		release := u.publisher.Release(t, "next")
		release.Etcd = minorAfter(release.GetEtcd(), 1)
		u.next = u.publisher.Bundle(t, release)
	})
	step(t, "what cannot follow is refused, and a dry run prints the plan", u.refuse)

	traffic := u.StartTraffic(t, u.nodes...)
	step(t, "the first node falls back from a bad image, and no other is touched", u.fallBack)
	step(t, "a disruption budget holds an update up, and a pause lifts its cordon", u.holdUp)
	step(t, "it goes on to the end, and leaves an operator's cordon", u.finish)
	step(t, "neither the writer nor the Service's client saw an outage", traffic.SawNoOutage)
	step(t, "a worker rolls back, and a member cannot leave its etcd's new version", func(t *testing.T) {
		contains(t, u.Runbook(t, "update.md", "Going back", map[string]string{"NODE": "node-4"}), "node-4 runs "+u.first)
		contains(t, u.Refusal(t, "node rollback --yes node-1"), "cannot return to "+u.first, "etcd")
	})
}

func minorAfter(text string, steps int) string {
	var major, minor int
	_, _ = fmt.Sscanf(version.Minor(text), "%d.%d", &major, &minor) // Nonsense would be refused.
	return fmt.Sprintf("v%d.%d.0", major, minor+steps)
}

func (u *updating) boots(t *testing.T, nodes ...string) (ids string) {
	for _, name := range nodes {
		ids += u.Record(t, name).GetStatus().GetBootId() + " "
	}
	return ids
}

func (u *updating) cordoned(t *testing.T) string {
	return u.Kubectl(t, "get nodes --field-selector spec.unschedulable=true --output jsonpath={.items[*].metadata.name}")
}

func (u *updating) refuse(t *testing.T) {
	before := u.boots(t, u.nodes...)
	older, skipping := u.publisher.Release(t, "older"), u.publisher.Release(t, "skipping")
	older.Built.Seconds--
	skipping.Kubernetes = minorAfter(skipping.GetKubernetes(), 2)
	whole, err := os.ReadFile(u.next)
	must(t, err)
	for path, cause := range map[string]string{
		u.publisher.BundleOf(t, older, nil):                                "older is older than " + u.first,
		u.publisher.BundleOf(t, skipping, nil):                             "Kubernetes would skip a minor version",
		u.NewPublisher(t).BundleOf(t, u.publisher.Release(t, "next"), nil): "which the cluster does not trust",
		cluster.File(t, "cut.bundle", string(whole[:len(whole)/2])):        "cut short",
	} {
		contains(t, u.Refusal(t, "cluster update", path), cause)
	}
	plan := strings.Join(strings.Fields(u.Metroctl(t, "cluster update --dry-run", u.next)), " ")
	contains(t, plan, "node-1 1 to take next node-2 2 to take next node-3 3 to take next node-4 4 to take next")
	contains(t, u.Metroctl(t, "cluster update status"), "never been updated")
	contains(t, u.Refusal(t, "node rollback --yes node-4"), "holds no release")
	cluster.Equal(t, "the cordoned nodes", u.cordoned(t), "")
	cluster.Equal(t, "the boots", u.boots(t, u.nodes...), before)
}

func (u *updating) fallBack(t *testing.T) {
	others := u.nodes[1:]
	before := u.boots(t, others...)
	bad := u.publisher.Bundle(t, u.publisher.Release(t, "bad"), "usr/bin/nft")
	contains(t, u.Refusal(t, "cluster update", bad), "has halted", "node-1: it stays on "+u.first, "keeps failing")
	cluster.Equal(t, "the version of node-1", u.Record(t, "node-1").GetStatus().GetVersion(), u.first)
	cluster.Equal(t, "the cordoned nodes", u.cordoned(t), "")
	cluster.Equal(t, "the other nodes' boots", u.boots(t, others...), before)
	for _, name := range others {
		if _, err := os.Stat(u.Node(t, name).Disk("/var/lib/metropolis/slots/b")); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("the idle slot of %s: %v", name, err)
		}
	}
	contains(t, u.Metroctl(t, "cluster events"), "node-1 reboots to try bad", "the update to bad has halted")
	contains(t, u.Metroctl(t, "cluster update abort"), "aborted")
	u.AwaitRecord(t, "node-1", "settle", func(n *pb.Node) bool { return n.GetStatus().GetSettings().GetRunning() })
}

func (u *updating) holdUp(t *testing.T) {
	snapshots := strings.Count(u.Metroctl(t, "cluster snapshots"), "\n")
	u.RunPod(t, "guarded", "node-1")
	u.Kubectl(t, "create poddisruptionbudget guard --selector name=guarded --min-available 1")
	u.Metroctl(t, "cluster update --no-wait", u.next)
	cluster.Eventually(t, "the status to name the budget", func() error {
		return cluster.Contains(u.Metroctl(t, "cluster update status"), "node-1: pod default/guarded cannot be evicted", "guard")
	})
	cluster.Equal(t, "the snapshots", strings.Count(u.Metroctl(t, "cluster snapshots"), "\n"), snapshots+1)
	cluster.Equal(t, "the cordoned nodes", u.cordoned(t), "node-1")
	contains(t, u.Metroctl(t, "cluster update pause"), "paused, with 0 of 4 nodes done")
	cluster.Equal(t, "the cordoned nodes", u.cordoned(t), "")
	u.Kubectl(t, "delete poddisruptionbudget guard")
}

func (u *updating) finish(t *testing.T) {
	u.Kubectl(t, "cordon node-4")
	contains(t, u.Metroctl(t, "cluster update resume"), "The cluster runs next")
	for _, name := range u.nodes {
		cluster.Equal(t, "the version of "+name, u.Record(t, name).GetStatus().GetVersion(), "next")
	}
	cluster.Equal(t, "the cordoned nodes", u.cordoned(t), "node-4")
	before := u.boots(t, u.nodes...)
	contains(t, u.Runbook(t, "update.md", "Updating", map[string]string{"out/metropolis.bundle": u.next}), "The cluster runs next")
	cluster.Equal(t, "the boots after a second run", u.boots(t, u.nodes...), before)
}

// TestUpdateOfOneNode takes bundles that claim new minor versions of etcd and Kubernetes.
func TestUpdateOfOneNode(t *testing.T) {
	u := newUpdating(t, "node-1")
	release := func(name string) *pb.Release {
		r := u.publisher.Release(t, name)
		r.Etcd, r.Kubernetes = minorAfter(r.GetEtcd(), 1), minorAfter(r.GetKubernetes(), 1)
		return r
	}
	settled := func(t *testing.T, version string) {
		u.AwaitRecord(t, "node-1", "settle on "+version, func(n *pb.Node) bool {
			return n.GetStatus().GetVersion() == version && n.GetStatus().GetSettings().GetRunning()
		})
	}
	step(t, "it runs a pod", func(t *testing.T) {
		u.up(t, "")
		u.RunPod(t, "web", "node-1")
	})
	step(t, "init falls back from a program that does not start", func(t *testing.T) {
		contains(t, u.Refusal(t, "cluster update", u.publisher.Bundle(t, release("empty"), "usr/bin/metropolis")), "keeps crashing", "no such file")
		settled(t, u.first)
	})
	step(t, "on trial it acknowledges no write, and after a power cut the old slot boots", func(t *testing.T) {
		// A worker that cannot reach its apiserver keeps the trial open for minutes. The rule goes with the power.
		node := u.Node(t, "node-1")
		node.Drop(t)
		node.Nft(t, fmt.Sprintf("add rule inet fault incoming ip saddr %s ip daddr %[1]s tcp dport %d drop", node.Address, ports.APIServer))
		u.Metroctl(t, "cluster update --no-wait", u.publisher.Bundle(t, release("bad")))
		u.AwaitRecord(t, "node-1", "be on trial", func(n *pb.Node) bool { return n.GetStatus().GetVersion() == "bad" })
		const wait = "takes no change that a fallback would lose"
		contains(t, u.Refusal(t, "node label --timeout 1s node-1 during=trial"), wait)
		cluster.Eventually(t, "the apiserver to refuse a write too", func() error {
			request := u.KubernetesAt(u.Node(t, "node-1").Address).CoreV1().RESTClient().Delete().Namespace("default").Resource("pods").Name("web")
			return cluster.Contains(fmt.Sprint(request.MaxRetries(0).Do(t.Context()).Error()), wait)
		})
		u.Metroctl(t, "local kill node-1")
		u.Metroctl(t, "local start node-1")
		settled(t, u.first)
		cluster.Eventually(t, "the update to halt", func() error {
			status, err := cluster.Get[pb.GetUpdateResponse](u.Cluster, "cluster update status")
			if len(status.GetUpdate().GetTurns()) > 0 {
				return errors.New("a turn is under way")
			}
			return errors.Join(err, cluster.Contains(status.GetUpdate().GetFailure(), "power cut"))
		})
		cluster.Equal(t, "the label", u.Record(t, "node-1").GetLabels()["during"], "")
	})
	step(t, "a good bundle is kept, and raises the cluster's Kubernetes", func(t *testing.T) {
		next := release("next")
		contains(t, u.Warnings(t, "cluster update", u.publisher.Bundle(t, next)), "fewer than three members", "only worker")
		status, err := cluster.Get[pb.GetClusterResponse](u.Cluster, "cluster status")
		must(t, err)
		cluster.Equal(t, "the cluster's Kubernetes", status.GetSettings().GetKubernetesMinor(), version.Minor(next.GetKubernetes()))
		u.Metroctl(t, "local kill node-1")
		u.Metroctl(t, "local start node-1")
		settled(t, "next")
		u.AwaitPod(t, "name=web")
	})
	step(t, "the next update takes the first slot, and can be rolled back", func(t *testing.T) {
		settled(t, "next")
		u.Metroctl(t, "cluster update", u.publisher.Bundle(t, release("third")))
		contains(t, u.Metroctl(t, "node rollback --yes node-1"), "node-1 runs next")
		u.AwaitPod(t, "name=web")
	})
}
