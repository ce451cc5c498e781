package faults

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"metropolis.local/metropolis/test/internal/cluster"
)

// heapSlack covers the profile's sampling, which counts in steps of half a MiB, and buffers that are pooled.
const heapSlack = 8 << 20

// footprint is what a node's process holds, and the node's mounts.
type footprint struct {
	// goroutines are counted by the function that they began in, and descriptors by what they lead to.
	goroutines, descriptors census
	mounts, heapBytes       int64
}

// census counts each kind apart. In a total, whatever was still busy at first would hide a leak of the same size.
type census map[string]int64

func (c census) total() (sum int64) {
	for _, count := range c {
		sum += count
	}
	return sum
}

// lower keeps the smaller count of each kind.
func (c census) lower(other census) {
	for kind, count := range c {
		c[kind] = min(count, other[kind])
	}
}

func (c census) exceeds(was census) error {
	var grown []error
	for _, kind := range slices.Sorted(maps.Keys(c)) {
		if c[kind] > was[kind] {
			grown = append(grown, fmt.Errorf("%s: %d have become %d", kind, was[kind], c[kind]))
		}
	}
	return errors.Join(grown...)
}

func (f footprint) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, %d mounts and %.1f MiB of heap",
		f.goroutines.total(), f.descriptors.total(), f.mounts, float64(f.heapBytes)/(1<<20))
}

// baselineOf looks until the node has stopped changing, so that work in passing is not taken for its own.
func baselineOf(t *testing.T, c *cluster.Cluster, name string) footprint {
	t.Helper()
	last := footprintOf(t, c, name)
	cluster.Eventually(t, name+" to come to rest", func() error {
		previous := last
		last = footprintOf(t, c, name)
		return errors.Join(last.goroutines.exceeds(previous.goroutines), previous.goroutines.exceeds(last.goroutines))
	})
	return last
}

// awaitFootprint waits until each kind has been seen to be no larger than it was.
func awaitFootprint(t *testing.T, c *cluster.Cluster, name string, was footprint) footprint {
	t.Helper()
	least := footprintOf(t, c, name)
	cluster.Eventually(t, fmt.Sprintf("%s to be back at %s", name, was), func() error {
		now := footprintOf(t, c, name)
		least.goroutines.lower(now.goroutines)
		least.descriptors.lower(now.descriptors)
		least.mounts, least.heapBytes = now.mounts, now.heapBytes
		if now.mounts > was.mounts || now.heapBytes > was.heapBytes+heapSlack {
			return fmt.Errorf("it is at %s", now)
		}
		return errors.Join(least.goroutines.exceeds(was.goroutines), least.descriptors.exceeds(was.descriptors))
	})
	return least
}

// serialNumber tells apart descriptors of one kind, such as socket:[4711] and socket:[4712].
var serialNumber = regexp.MustCompile(`[0-9a-f-]*[0-9][0-9a-f-]*`)

func footprintOf(t *testing.T, c *cluster.Cluster, name string) footprint {
	node := c.Node(t, name)
	dir := node.Path(fmt.Sprint("/proc/", node.Process(t, "metropolis-node").PID))
	descriptors, err := os.ReadDir(dir + "/fd")
	mounts, mountsErr := os.ReadFile(dir + "/mountinfo")
	cluster.Must(t, errors.Join(err, mountsErr))
	f := footprint{descriptors: census{}, mounts: int64(strings.Count(string(mounts), "\n"))}
	for _, descriptor := range descriptors {
		if target, err := os.Readlink(filepath.Join(dir, "fd", descriptor.Name())); err == nil { // Otherwise it has been closed.
			f.descriptors[serialNumber.ReplaceAllString(target, "N")]++
		}
	}
	f.goroutines, f.heapBytes = profileCensus(t, c, name, "goroutine"), profileCensus(t, c, name, "heap").total()
	return f
}

// profileCensus adds up a profile's last column, which for the heap is the bytes in use, by each stack's
// outermost function. It leaves out the backlog of the logs, which grows to its bound.
func profileCensus(t *testing.T, c *cluster.Cluster, node, kind string) census {
	p, err := profile.ParseData([]byte(c.Metroctl(t, "debug pprof", node, kind)))
	cluster.Must(t, err)
	counts := census{}
	for _, sample := range p.Sample {
		var functions []string
		for _, location := range sample.Location {
			for _, line := range location.Line {
				functions = append(functions, line.Function.Name)
			}
		}
		if len(functions) > 0 && !slices.ContainsFunc(functions, func(name string) bool { return strings.Contains(name, "/logtree.") }) {
			counts[functions[len(functions)-1]] += sample.Value[len(sample.Value)-1]
		}
	}
	return counts
}
