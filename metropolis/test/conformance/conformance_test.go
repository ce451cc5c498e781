// Package conformance runs Kubernetes' own end-to-end suite, unmodified, on a cluster of two workers.
//
// With no flags it runs a sample. `make conformance` runs it all, and keeps the results, so that a
// run takes up where the last one stopped. A test with no result counts as failed.
package conformance

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/runner"
)

var (
	focus      = flag.String("focus", sample(), "run the tests whose names match this `regexp`")
	except     = flag.String("except", "^$", "leave out the tests whose names match this `regexp`")
	resultsDir = flag.String("results", "", "keep JUnit files in this `directory`, and leave out the tests that have a result there")
	retry      = flag.Bool("retry", false, "run the tests that failed again")
	procs      = flag.Int("procs", 12, "how many ordinary tests run at once")
	limit      = flag.Duration("limit", 3*time.Hour, "stop testing after this long; tests that are cut short have no result")
)

func TestMain(m *testing.M) {
	runner.Main(m, runner.Idle, runner.Plan{
		{Test: "TestConformance", Share: runner.Heavy},
	})
}

// sample touches each part that Metropolis wires together, and each stand-in image.
func sample() string {
	return `(` + strings.Join([]string{
		`AdmissionWebhook .* should mutate configmap`,
		`Aggregator Should be able to support the .* Sample API Server`,
		`Garbage collector should delete pods created by rc when not orphaning`,
		`Deployment RollingUpdateDeployment should delete old pods and create new ones`,
		`ServiceAccounts ServiceAccountIssuerDiscovery should support OIDC discovery`,
		`Update Demo should create and stop a replication controller`,
		`Kubectl logs logs should be able to retrieve and filter logs`,
		`DNS should provide DNS for services`,
		`HostPort validates that there is no conflict`,
		`Networking Granular Checks: Pods should function for intra-pod communication: udp`,
		`Services should be able to create a functioning NodePort service`,
		`ImageVolume should succeed with pod and pull policy of Always`,
		`Pods should support remote command execution over websockets`,
		`Security Context .* should not allow privilege escalation when false`,
		`Sysctls .* should support sysctls`,
		`EmptyDir volumes should support \(non-root,0644,tmpfs\)`,
		`Projected combined should project all components`,
	}, "|") + `).*\[Conformance\]`
}

func TestConformance(t *testing.T) {
	pattern, err := regexp.Compile(*focus)
	cluster.Must(t, err)
	s := newSuite(t, *resultsDir)
	all := s.list(t)
	unwanted, err := regexp.Compile(*except)
	cluster.Must(t, err)
	chosen := slices.DeleteFunc(matching(all, pattern), unwanted.MatchString)
	if len(chosen) == 0 {
		t.Fatalf("no test matches %s", pattern)
	}
	before, err := readResults(s.results)
	cluster.Must(t, err)
	if pending := before.pending(chosen, *retry); len(pending) > 0 {
		s.run(t, pending)
	}

	after, err := readResults(s.results)
	cluster.Must(t, err)
	for _, name := range chosen {
		if r, ok := after[name]; ok && !r.passed {
			t.Errorf("%s\n%s\nSee %s.", name, r.cause, r.file)
		}
	}
	if missing := after.pending(chosen, false); len(missing) > 0 {
		t.Errorf("%d tests have no result, such as %s", len(missing), missing[0])
	}
	fmt.Println("In focus:   ", after.count(chosen))
	fmt.Println("Conformance:", after.count(matching(all, regexp.MustCompile(`\[Conformance\]`))))
}

func matching(names []string, pattern *regexp.Regexp) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !pattern.MatchString(name) })
}

// run starts a cluster, runs the tests on it, and saves its nodes' logs beside the results.
func (s *suite) run(t *testing.T, names []string) {
	c := cluster.New(t)
	clusterFile, repositories := serveStandIns(t, s.tools)
	s.env = append(s.env, "KUBE_TEST_REPO_LIST="+cluster.File(t, "repositories.yaml", repositories))
	c.Up(t, "--nodes 2 --config "+cluster.File(t, "cluster.yaml", clusterFile))
	callFromAfar(t, c.Node(t, "node-1"), c.Node(t, "node-2"))
	s.kubeconfig = cluster.File(t, "kubeconfig", c.Metroctl(t, "kubeconfig -"))
	s.runShards(t, names, *procs, time.Now().Add(*limit))
	for _, node := range []string{"node-1", "node-2"} {
		path := filepath.Join(s.results, s.began+"-"+node+".log")
		cluster.Must(t, os.WriteFile(path, []byte(c.Metroctl(t, "node logs", node)), 0o644))
	}
}
