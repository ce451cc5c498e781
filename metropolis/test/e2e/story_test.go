// Package e2e tells the stories of whole clusters. Each test starts one, and its subtests are the
// steps of its story: they share the cluster, run in order, and stop at the first that fails.
//
// Run them with `make test-cluster`, and add ARGS=-v to see the times and sizes that they measure.
package e2e

import (
	"slices"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/runner"
)

func TestMain(m *testing.M) {
	runner.Main(m, runner.Ordinary, runner.Plan{
		{Test: "TestBalancers", Share: runner.Heavy},
		{Test: "TestMembership", Share: runner.Ordinary},
		{Test: "TestSingleNode", Share: runner.Ordinary},
		{Test: "TestSpellingsOfAClusterFile", Share: runner.Idle},
		{Test: "TestMistakesInAClusterFile", Share: runner.Idle},
		{Test: "TestRangeOverTheNodesNetwork", Share: runner.Idle},
		{Test: "TestNodeProgramRefusesToRunOnTheHost", Share: runner.Idle},
	})
}

var (
	step     = cluster.Step
	must     = cluster.Must
	contains = cluster.MustContain
)

// within logs how long something took, and holds it to a bound that the manual promises.
func within(t *testing.T, what string, took, bound time.Duration) {
	t.Helper()
	t.Logf("%s: %.2f s", what, took.Seconds())
	if took > bound {
		t.Errorf("%s must take at most %s", what, bound)
	}
}

// without returns a list less some of its items.
func without(all []string, items ...string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(s string) bool { return slices.Contains(items, s) })
}

// runsOnly checks that a node runs its init, its node process, these programs and nothing else.
func runsOnly(t *testing.T, node cluster.Node, programs ...string) {
	t.Helper()
	all, err := node.Processes()
	must(t, err)
	for _, p := range all {
		if p.Program != "metropolis" && p.Program != "metropolis-node" && !slices.Contains(programs, p.Program) {
			t.Errorf("%s still runs %s", node.Name, p.Program)
		}
	}
}

// undisturbed notes a node's processes, and returns a check that they are still the same ones.
func undisturbed(t *testing.T, node cluster.Node, programs ...string) func() {
	t.Helper()
	var before []cluster.Process
	for _, program := range programs {
		before = append(before, node.Process(t, program))
	}
	return func() {
		t.Helper()
		for _, p := range before {
			cluster.Equal(t, "the process of "+p.Program, node.Process(t, p.Program), p)
		}
	}
}
