// Package daytwo tells the stories of clusters that have been running for a while: their users,
// their upkeep, and the disasters that they come back from. The subtests of a test are the steps
// of its story: they share a cluster, run in order, and stop at the first that fails.
package daytwo

import "metropolis.local/metropolis/test/internal/cluster"

var (
	step     = cluster.Step
	must     = cluster.Must
	contains = cluster.MustContain
)
