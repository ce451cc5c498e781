package pid1

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// Cgroup is a process's place in one hierarchy.
type Cgroup struct {
	// Controllers names a v1 hierarchy, as in "cpu,cpuacct" or "name=systemd".
	// It is empty for v2.
	Controllers string
	Path        string
}

// Has reports whether this is the v1 hierarchy of a controller.
func (c Cgroup) Has(controller string) bool {
	return slices.Contains(strings.Split(c.Controllers, ","), controller)
}

// OwnCgroups returns this process's cgroups, and whether the kernel's resources
// are controlled through v1. If not, stray v1 hierarchies are left out.
func OwnCgroups() (groups []Cgroup, v1 bool, err error) {
	data, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, false, err
	}
	for line := range strings.Lines(string(data)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) != 3 {
			return nil, false, fmt.Errorf("unexpected line %q in /proc/self/cgroup", line)
		}
		group := Cgroup{Controllers: fields[1], Path: fields[2]}
		groups, v1 = append(groups, group), v1 || group.Has("memory")
	}
	if !v1 {
		groups = slices.DeleteFunc(groups, func(c Cgroup) bool { return c.Controllers != "" })
	}
	return groups, v1, nil
}

// mountCgroups mounts the hierarchies that the kernel uses. The cgroup
// namespace makes the node's own group the root of each.
func mountCgroups() error {
	groups, v1, err := OwnCgroups()
	if err != nil {
		return err
	}
	if !v1 {
		return mountCgroupV2()
	}
	if err := apply(mount{"tmpfs", cgroupRoot, "tmpfs", inert, "mode=755"}); err != nil {
		return err
	}
	for _, group := range groups {
		if group.Controllers == "" {
			continue
		}
		if err := mountCgroupV1(group.Controllers); err != nil {
			return err
		}
	}
	return apply(mount{target: cgroupRoot, flags: unix.MS_REMOUNT | unix.MS_RDONLY | inert})
}

func mountCgroupV1(controllers string) error {
	options := controllers
	dir, named := strings.CutPrefix(controllers, "name=")
	if named {
		options = "none," + options
	}
	if err := apply(mount{"cgroup", filepath.Join(cgroupRoot, dir), "cgroup", inert, options}); err != nil {
		return err
	}
	for alias := range strings.SplitSeq(dir, ",") {
		if alias == dir {
			continue
		}
		if err := os.Symlink(dir, filepath.Join(cgroupRoot, alias)); err != nil {
			return err
		}
	}
	return nil
}

// mountCgroupV2 moves PID 1 to a leaf, because only a group with no process of
// its own can hand controllers down to the kubelet's.
func mountCgroupV2() error {
	if err := apply(mount{"cgroup2", cgroupRoot, "cgroup2", inert, ""}); err != nil {
		return err
	}
	if err := os.Mkdir(cgroupRoot+"/system", 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(cgroupRoot+"/system/cgroup.procs", []byte("1"), 0); err != nil {
		return err
	}
	available, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	if err != nil {
		return err
	}
	for controller := range strings.FieldsSeq(string(available)) {
		if err := os.WriteFile(cgroupRoot+"/cgroup.subtree_control", []byte("+"+controller), 0); err != nil {
			return fmt.Errorf("delegating the %s controller: %w", controller, err)
		}
	}
	return nil
}
