package cluster

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/network/netdump"
)

// Each of these holds a local cluster's ID.
var (
	networkName = regexp.MustCompile(`^metro([0-9a-f]{6})\b`)
	cgroupName  = regexp.MustCompile(`metropolis-([0-9a-f]{6})-node-\d+`)
	diskName    = regexp.MustCompile(`-([0-9a-f]{6})/node-\d+$`)
	recordedID  = regexp.MustCompile(`"id": "([0-9a-f]{6})"`)
)

// Footprint lists what the user's local clusters have on the host, each after its kind: process, mount,
// link, rule, cgroup or disk. It asks the kernel, and does not trust the records that `local down` goes by.
//
// Processes and cgroups are in sight of every test. They count if they have the ID of a record, link,
// rule or disk that this call or an earlier one has seen.
func (c *Cluster) Footprint(t *testing.T) []string {
	t.Helper()
	found := slices.Concat(c.ownedByNamespace(t), c.ownedByID(t))
	slices.Sort(found)
	return slices.Compact(found)
}

// DownLeavesNothing runs `local down`, and checks that the footprint is then empty.
func (c *Cluster) DownLeavesNothing(t *testing.T) {
	t.Helper()
	before := c.Footprint(t)
	c.Metroctl(t, "local down --yes")
	if left := c.Footprint(t); len(left) > 0 {
		t.Errorf("of %d things, the host is left with %q", len(before), left)
	}
}

// ownedByNamespace looks in the test's own network and directory, and notes the IDs that it meets.
func (c *Cluster) ownedByNamespace(t *testing.T) (found []string) {
	t.Helper()
	note := func(pattern *regexp.Regexp, text string) bool {
		match := pattern.FindStringSubmatch(text)
		if match != nil {
			c.ids[match[1]] = true
		}
		return match != nil
	}
	links, err := netdump.Whole(netlink.LinkList)
	Must(t, err)
	for _, link := range links {
		if note(networkName, link.Attrs().Name) {
			found = append(found, "link "+link.Attrs().Name)
		}
	}
	tables, err := new(nftables.Conn).ListTables()
	Must(t, err)
	for _, table := range tables {
		if note(networkName, table.Name) {
			found = append(found, "rule table "+table.Name)
		}
	}
	disks, err := filepath.Glob(filepath.Join(c.LocalDir(), "*/node-*"))
	Must(t, err)
	for _, disk := range disks {
		note(diskName, disk)
		found = append(found, "disk "+disk)
	}
	records, err := filepath.Glob(filepath.Join(c.LocalDir(), "*.cluster"))
	Must(t, err)
	for _, path := range records {
		record, err := os.ReadFile(path)
		Must(t, err)
		note(recordedID, string(record))
	}
	return found
}

func (c *Cluster) ownedByID(t *testing.T) (found []string) {
	t.Helper()
	processes, err := filepath.Glob("/proc/[0-9]*")
	Must(t, err)
	for _, dir := range processes {
		p := Process{dir: dir}
		if group := cgroupName.FindStringSubmatch(p.read("cgroup")); group != nil && c.ids[group[1]] && p.read("cmdline") != "" {
			found = append(found, "process in "+group[0])
		}
		if strings.Contains(p.read("mountinfo"), filepath.Base(c.dir)+"/") {
			found = append(found, "mount seen by "+dir)
		}
	}
	// An error means that a cgroup has gone since it was listed.
	Must(t, filepath.WalkDir("/sys/fs/cgroup", func(path string, entry os.DirEntry, err error) error {
		if err != nil {
			return nil
		}
		group := cgroupName.FindStringSubmatch(entry.Name())
		if group == nil {
			return nil
		}
		if c.ids[group[1]] {
			found = append(found, "cgroup "+path)
		}
		return filepath.SkipDir
	}))
	return found
}
