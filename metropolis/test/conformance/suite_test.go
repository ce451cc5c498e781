package conformance

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/standin"
)

// shardSize keeps the names of a shard's tests within the length of one argument.
const shardSize = 450

var (
	serial = regexp.MustCompile(`\[(Serial|Disruptive)\]`)
	// These tests idle for minutes, so they all start at once, beside the ordinary ones.
	slow = regexp.MustCompile(`\[Slow\].*\[Conformance\]|\[Conformance\].*\[Slow\]|` +
		`(Probing container should (\*not\* be restarted|have monotonically)|CronJob should (schedule|replace)).*\[Conformance\]`)
)

// suite is upstream's test program, as `make conformance-tools` builds it.
type suite struct {
	tools      string
	results    string
	began      string // starts the name of each file of this run, so that later runs sort later
	env        []string
	kubeconfig string
	driverFlag string
}

func newSuite(t *testing.T, results string) *suite {
	t.Helper()
	if results == "" {
		results = t.TempDir()
	}
	results, err := filepath.Abs(results)
	cluster.Must(t, err)
	cluster.Must(t, os.MkdirAll(results, 0o755))
	tools := standin.Tool(t, "")
	driver, err := filepath.Abs("testdata/driver.yaml")
	cluster.Must(t, err)
	return &suite{
		tools: tools, results: results, began: time.Now().UTC().Format("20060102-150405"),
		driverFlag: "--storage.testdriver=" + driver,
		// No proxy, and nothing that could lead to another cluster.
		env: []string{"PATH=" + filepath.Dir(tools) + ":" + os.Getenv("PATH"), "HOME=" + t.TempDir()},
	}
}

func (s *suite) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.tools, program), args...)
	cmd.Env = s.env
	return cmd
}

// list returns the names of all the suite's tests, sorted.
func (s *suite) list(t *testing.T) []string {
	t.Helper()
	out, err := s.command("e2e.test", "--list-tests", s.driverFlag).CombinedOutput()
	if err != nil {
		t.Fatalf("listing the tests: %v: run `make conformance-tools`\n%s", err, out)
	}
	var names []string
	for _, match := range regexp.MustCompile(`(?m)^ +\S+\.go:\d+: (.+)$`).FindAllSubmatch(out, -1) {
		names = append(names, strings.TrimSpace(string(match[1])))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// runShards runs the tests that can share a cluster, and then those that need it to themselves.
func (s *suite) runShards(t *testing.T, names []string, procs int, deadline time.Time) {
	var alone, idle, ordinary []string
	for _, name := range names {
		switch {
		case serial.MatchString(name):
			alone = append(alone, name)
		case slow.MatchString(name):
			idle = append(idle, name)
		default:
			ordinary = append(ordinary, name)
		}
	}
	run := func(kind string, names []string, procs int) {
		for i, shard := range slices.Collect(slices.Chunk(names, shardSize)) {
			if err := s.runShard(t, fmt.Sprintf("%s-%s-%d", s.began, kind, i+1), shard, procs, deadline); err != nil {
				t.Error(err)
			}
		}
	}
	var sharing sync.WaitGroup
	sharing.Go(func() { run("slow", idle, len(idle)) })
	sharing.Go(func() { run("parallel", ordinary, procs) })
	sharing.Wait()
	run("serial", alone, 1)
}

// runShard is one run of ginkgo, which leaves a log and a JUnit file. A test's failure is no error.
func (s *suite) runShard(t *testing.T, shard string, names []string, procs int, deadline time.Time) error {
	left := time.Until(deadline)
	if left <= 0 {
		return nil
	}
	log, err := os.Create(filepath.Join(s.results, shard+".log"))
	if err != nil {
		return err
	}
	defer log.Close()
	procs = min(procs, len(names))
	t.Logf("running %d tests, %d at a time; follow %s", len(names), procs, log.Name())
	cmd := s.command("ginkgo", "--no-color", "--silence-skips", "-v", fmt.Sprint("--procs=", procs),
		"--timeout="+left.String(), "--grace-period=5s", "--focus="+exactly(names), filepath.Join(s.tools, "e2e.test"), "--",
		"--provider=skeleton", "--num-nodes=2", s.driverFlag, "--kubeconfig="+s.kubeconfig, "--disable-log-dump",
		"--report-dir="+s.results, "--report-prefix="+shard+"-")
	cmd.Stdout, cmd.Stderr = log, log
	failure := cmd.Run()
	if _, err := os.Stat(filepath.Join(s.results, "junit_"+shard+"-01.xml")); err != nil {
		return fmt.Errorf("ginkgo left no results; see %s: %w", log.Name(), errors.Join(failure, err))
	}
	return nil
}

// exactly returns a pattern for these tests alone. Ginkgo puts the suite's title before each name.
func exactly(names []string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = regexp.QuoteMeta(name)
	}
	return `^Kubernetes e2e suite +(?:` + strings.Join(quoted, "|") + `) *$`
}
