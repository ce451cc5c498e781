// Package runner runs the tests that start clusters. Each test gets a process of its own, in a network
// namespace that has only loopback. So neither the test, metroctl nor a node can reach past this
// machine, and clusters need no subnets of their own to run side by side.
//
//	go test ─► a package's program ─┬─ waits for a slot ─► the program again, for TestA alone
//	                                └─ waits for a slot ─► the program again, for TestB alone
//
// The slots belong to the machine, so every package that runs at the same time shares them.
package runner

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/sandbox"
)

// Plan gives the Share of each test that does not take one slot. The tests that it names start
// first, in its order, so that a long one does not end alone.
type Plan []struct {
	Test  string
	Share Share
}

// Main is the whole TestMain of a package whose tests start clusters. Each test that the plan leaves
// out takes the usual share.
func Main(m *testing.M, usual Share, plan Plan) {
	flag.Parse()
	switch {
	case sandbox.Inside():
		exitOn(netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}))
		m.Run()
	case flag.Lookup("test.list").Value.String() != "":
		m.Run()
	default:
		tests, err := delegateAll(usual, plan)
		exitOn(err)
		// The slots limit how many run at once. Go must not cache a result, since it cannot see what a child reads.
		exitOn(flag.Set("test.parallel", fmt.Sprint(len(tests))))
		exitOn(flag.Set("test.testlogfile", ""))
		testing.Main(regexp.MatchString, tests, nil, nil)
	}
}

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// delegateAll returns, for each of this program's tests, one of the same name that runs it in a child.
// Go's own runner then applies -run, -count and the rest to those.
func delegateAll(usual Share, plan Plan) ([]testing.InternalTest, error) {
	listed, err := exec.Command("/proc/self/exe", "-test.list=^Test").Output()
	if err != nil {
		return nil, fmt.Errorf("listing the tests: %w", err)
	}
	names := strings.Fields(string(listed))
	var tests []testing.InternalTest
	var line queue
	add := func(name string, share Share) {
		tests = append(tests, testing.InternalTest{Name: name, F: func(t *testing.T) {
			turn := line.join()
			t.Parallel()
			release, err := turn.take(share)
			if err != nil {
				t.Fatal(err)
			}
			defer release()
			runInChild(t, except(names, name))
		}})
	}
	unplanned := names
	for _, p := range plan {
		if !slices.Contains(unplanned, p.Test) {
			return nil, fmt.Errorf("the plan names %s, which is no test of this package, or names it twice", p.Test)
		}
		add(p.Test, p.Share)
		unplanned = except(unplanned, p.Test)
	}
	for _, name := range unplanned {
		add(name, usual)
	}
	return tests, nil
}

func except(names []string, name string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(other string) bool { return other == name })
}

// runInChild skips the other tests, and so leaves -run as it was typed, to choose among subtests.
func runInChild(t *testing.T, others []string) {
	skip := "^(" + strings.Join(others, "|") + ")$"
	if typed := flag.Lookup("test.skip").Value.String(); typed != "" {
		skip += "|" + typed
	}
	child := sandbox.Command(sandbox.Network, "-test.skip="+skip, "-test.count=1", "-test.testlogfile=")
	child.Stdout = t.Output()
	child.Stderr = child.Stdout
	began := time.Now()
	if err := child.Run(); err != nil {
		t.Errorf("its process: %v", err)
	}
	// Go's own figure includes the wait for a slot.
	t.Logf("it ran for %s", time.Since(began).Round(time.Second))
}
