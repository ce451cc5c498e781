// Package workloads runs what users run, on one cluster of three workers. Only node-1 is a controller.
//
// Each step leaves the cluster as it found it, so that one can be run alone:
//
//	make test-cluster ARGS='-run TestWorkloads/volumes'
package workloads

import (
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/runner"
)

func TestMain(m *testing.M) {
	runner.Main(m, runner.Ordinary, runner.Plan{
		{Test: "TestWorkloads", Share: runner.Ordinary},
		{Test: "TestConventions", Share: runner.Ordinary},
	})
}

// The API's address decides the nodes' subnet, which the pool must be in.
const clusterFile = `
api: {address: 10.147.100.2}
loadBalancer: {pools: [10.147.100.200-10.147.100.209]}
`

func TestWorkloads(t *testing.T) {
	c := cluster.New(t)
	c.Up(t, "--nodes 3 --config "+cluster.File(t, "cluster.yaml", clusterFile))
	for _, step := range []struct {
		name string
		run  func(*testing.T, *cluster.Cluster)
	}{
		{"volumes", testVolumes},
		{"network", testNetwork},
		{"traffic", testTraffic},
		{"chart", testChart},
		{"settings", testSettings},
		{"full disk", testFullDisk}, // last, since it moves node-1 to a disk that ends with it
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(t, c) }) {
			return
		}
	}
}
