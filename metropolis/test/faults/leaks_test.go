package faults

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"metropolis.local/metropolis/test/internal/cluster"
)

var (
	roleChanges = flag.Int("role-changes", 4, "how many TestLeaks makes")
	shortPods   = flag.Int("pods", 10, "how many TestLeaks runs")
)

// heapSlack covers the profile's sampling, which counts in steps of half a MiB, and buffers that are pooled.
const heapSlack = 8 << 20

// footprint is what a node's process holds, and the node's mounts.
type footprint struct{ Goroutines, Descriptors, Mounts, HeapBytes int64 }

func TestLeaks(t *testing.T) {
	c := cluster.New(t)
	c.Up(t, "--nodes 2")
	// Whatever is made once, on first use, belongs to the baseline.
	changeRoles(t, c, 2, "cm,kc")
	runShortPods(t, c, 1)
	before := map[string]footprint{"node-1": footprintOf(t, c, "node-1"), "node-2": footprintOf(t, c, "node-2")}
	process := c.Node(t, "node-2").Process(t, "metropolis-node")

	changeRoles(t, c, *roleChanges, "kw", "cm", "kw", "kw", "cm,kc", "kw", "cm", "kw", "kw", "cm")
	runShortPods(t, c, *shortPods)

	if c.Node(t, "node-2").Process(t, "metropolis-node") != process {
		t.Fatal("the node process has restarted")
	}
	for name, was := range before {
		t.Logf("%s: %+v, and after %d role changes and %d pods, %+v", name, was, *roleChanges, *shortPods, awaitFootprint(t, c, name, was))
	}
}

// changeRoles gives node-2 each of the roles in turn and takes them back. It is a worker, so that one goes first.
func changeRoles(t *testing.T, c *cluster.Cluster, changes int, turns ...string) {
	for i := range changes / 2 {
		roles, verbs := turns[i%len(turns)], []string{"add", "remove"}
		if roles == "kw" {
			slices.Reverse(verbs)
		}
		for _, verb := range verbs {
			c.Metroctl(t, "node "+verb+" role", roles, "node-2")
		}
	}
}

const shortJob = `
apiVersion: batch/v1
kind: Job
metadata: {name: short}
spec:
  completions: %d
  parallelism: 20
  backoffLimit: 0
  template:
    spec:
      nodeSelector: {kubernetes.io/hostname: node-2}
      restartPolicy: Never
      containers: [{name: short, image: ` + cluster.DemoImage + `, args: [sh, -c, exit]}]
`

// runShortPods runs them in Jobs that each end well within a command's patience.
func runShortPods(t *testing.T, c *cluster.Cluster, count int) {
	const batch = 100
	for ; count > 0; count -= batch {
		c.Kubectl(t, "create --filename", cluster.File(t, "job.yaml", fmt.Sprintf(shortJob, min(count, batch))))
		c.Kubectl(t, "wait job/short --for condition=Complete --timeout 2m")
		c.Kubectl(t, "delete job/short --cascade=foreground")
	}
}

func awaitFootprint(t *testing.T, c *cluster.Cluster, name string, was footprint) (now footprint) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprintf("%s to be back at %+v", name, was), func() error {
		now = footprintOf(t, c, name)
		if now.Goroutines > was.Goroutines || now.Descriptors > was.Descriptors || now.Mounts > was.Mounts || now.HeapBytes > was.HeapBytes+heapSlack {
			return fmt.Errorf("it is at %+v", now)
		}
		return nil
	})
	return now
}

func footprintOf(t *testing.T, c *cluster.Cluster, name string) footprint {
	node := c.Node(t, name)
	dir := node.Path(fmt.Sprint("/proc/", node.Process(t, "metropolis-node").PID))
	descriptors, err := os.ReadDir(dir + "/fd")
	mounts, mountsErr := os.ReadFile(dir + "/mountinfo")
	cluster.Must(t, errors.Join(err, mountsErr))
	return footprint{
		Goroutines: profileTotal(t, c, name, "goroutine"), HeapBytes: profileTotal(t, c, name, "heap"),
		Descriptors: int64(len(descriptors)), Mounts: int64(strings.Count(string(mounts), "\n")),
	}
}

// profileTotal adds up a profile's last column, which for the heap is the bytes in use. It leaves out
// the backlog of the logs, which grows to its bound.
func profileTotal(t *testing.T, c *cluster.Cluster, node, kind string) (total int64) {
	p, err := profile.ParseData([]byte(c.Metroctl(t, "debug pprof", node, kind)))
	cluster.Must(t, err)
	for _, sample := range p.Sample {
		if !slices.ContainsFunc(sample.Location, func(l *profile.Location) bool {
			return slices.ContainsFunc(l.Line, func(line profile.Line) bool { return strings.Contains(line.Function.Name, "/logtree.") })
		}) {
			total += sample.Value[len(sample.Value)-1]
		}
	}
	return total
}
