package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/netdump"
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

var (
	networkName = regexp.MustCompile(`^metro[0-9a-f]{6}\b`)
	cgroupName  = regexp.MustCompile(`metropolis-[0-9a-f]{6}-node-\d+`)
)

// Footprint lists what local clusters have on the host, each after its kind: process, mount, link,
// rule, cgroup or disk. It asks the kernel, and not the records that `local down` goes by, so it
// includes other users' clusters.
func (c *Cluster) Footprint(t *testing.T) []string {
	t.Helper()
	var found []string
	add := func(kind, name string) { found = append(found, kind+" "+name) }

	processes, err := filepath.Glob("/proc/[0-9]*")
	Must(t, err)
	for _, dir := range processes {
		p := Process{dir: dir}
		if group := cgroupName.FindString(p.read("cgroup")); group != "" && p.read("cmdline") != "" {
			add("process", "in "+group)
		}
		if strings.Contains(p.read("mountinfo"), filepath.Base(c.dir)) {
			add("mount", "seen by "+dir)
		}
	}
	links, err := netdump.Whole(netlink.LinkList)
	Must(t, err)
	for _, link := range links {
		if networkName.MatchString(link.Attrs().Name) {
			add("link", link.Attrs().Name)
		}
	}
	tables, err := new(nftables.Conn).ListTables()
	Must(t, err)
	for _, table := range tables {
		if networkName.MatchString(table.Name) {
			add("rule", "table "+table.Name)
		}
	}
	// An error means that a cgroup has gone since it was listed.
	Must(t, filepath.WalkDir("/sys/fs/cgroup", func(path string, entry os.DirEntry, err error) error {
		if err == nil && cgroupName.MatchString(entry.Name()) {
			add("cgroup", path)
			return filepath.SkipDir
		}
		return nil
	}))
	disks, err := filepath.Glob(filepath.Join(c.LocalDir(), "*/node-*"))
	Must(t, err)
	for _, disk := range disks {
		add("disk", disk)
	}
	slices.Sort(found)
	return slices.Compact(found)
}
