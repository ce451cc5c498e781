package faults

import (
	"flag"
	"fmt"
	"slices"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
)

var (
	roleChanges = flag.Int("role-changes", 4, "how many the search for leaks makes")
	shortPods   = flag.Int("pods", 10, "how many the search for leaks runs")
)

func (a *access) lookForLeaks(t *testing.T) {
	c := a.Cluster
	// Whatever is made once, on first use, belongs to the baseline.
	changeRoles(t, c, 4, "cm,kc", "kw")
	runShortPods(t, c, 1)
	before := map[string]footprint{"node-1": baselineOf(t, c, "node-1"), "node-2": baselineOf(t, c, "node-2")}
	process := c.Node(t, "node-2").Process(t, "metropolis-node")

	changeRoles(t, c, *roleChanges, "kw", "cm,kc", "kw", "kw", "cm", "kw", "cm", "kw", "kw", "cm")
	runShortPods(t, c, *shortPods)

	if c.Node(t, "node-2").Process(t, "metropolis-node") != process {
		t.Fatal("the node process has restarted")
	}
	for name, was := range before {
		t.Logf("%s: %s, and after %d role changes and %d pods, %s", name, was, *roleChanges, *shortPods, awaitFootprint(t, c, name, was))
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
