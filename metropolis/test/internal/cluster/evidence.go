package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const evidenceLines = 40

// printEvidence prints each node's tree and last log lines, and its console, which needs no answer
// from the node.
func (c *Cluster) printEvidence(t *testing.T) {
	nodes, err := c.nodes()
	if err != nil {
		t.Log(err)
	}
	for _, n := range nodes {
		var report strings.Builder
		for _, command := range []string{"debug tree", fmt.Sprint("node logs --tail ", evidenceLines)} {
			text, err := c.TryMetroctl(command, n.Name, "--context", n.Cluster, "--timeout", "10s")
			if err != nil {
				fmt.Fprintf(&report, "--- %v", err)
				break
			}
			fmt.Fprintf(&report, "--- %s\n%s", command, text)
		}
		console := slices.Collect(strings.Lines(n.console()))
		t.Logf("%s of %s is %s\n%s--- console\n%s", n.Name, n.Cluster, n.State, &report,
			strings.Join(console[max(0, len(console)-evidenceLines):], ""))
	}
}

// raceReport starts the name of each file that the race detector writes, in the user's directory for
// metroctl, and in /var for a node.
const raceReport = "race"

// upstreamRace is on both sides of a race in client-go, which reads a pointer to a certificate just after
// it has let go of the lock. Either value is a valid certificate.
const upstreamRace = "k8s.io/client-go/transport.(*dynamicClientCert).loadClientCert()"

// reportRaces fails the test with what a build that has the race detector found.
func (c *Cluster) reportRaces(t *testing.T) {
	for _, dir := range []string{c.dir, filepath.Join(c.LocalDir(), "*/node-*/var")} {
		reports, err := filepath.Glob(filepath.Join(dir, raceReport+".[0-9]*"))
		Must(t, err)
		for _, path := range reports {
			text, err := os.ReadFile(path)
			Must(t, err)
			for report := range strings.SplitSeq(string(text), "==================") {
				if strings.TrimSpace(report) != "" && strings.Count(report, upstreamRace) < 2 {
					t.Errorf("%s:%s", path, report)
				}
			}
		}
	}
}
