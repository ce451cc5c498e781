// Package daytwo tells the stories of clusters that have been running for a while: their users,
// their upkeep, and the disasters that they come back from. The subtests of a test are the steps
// of its story: they share a cluster, run in order, and stop at the first that fails.
package daytwo

import (
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
)

// step ends the story if f fails, since what follows builds on it.
func step(t *testing.T, name string, f func(*testing.T)) {
	t.Helper()
	if !t.Run(name, f) {
		t.FailNow()
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	cluster.Must(t, err)
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	must(t, cluster.Contains(text, parts...))
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}
