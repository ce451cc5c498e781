package local

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/system/pid1"
)

// cgroup is a node's group in one hierarchy. A node's first one is the one that
// can freeze, and is where its processes are looked for.
type cgroup struct {
	Dir string `json:"dir"`
	V2  bool   `json:"v2"`
}

// planCgroups places a group of a name in each hierarchy, as near beneath this
// process's own as the kernel allows, so that limits on the launcher hold.
func planCgroups(name string) ([]cgroup, error) {
	own, v1, err := pid1.OwnCgroups()
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, err
	}
	var plan []cgroup
	canFreeze := false
	for _, group := range own {
		v2 := group.Controllers == ""
		top, parent := locate(group, mounts)
		switch {
		case parent == "" && v1 && v2:
			continue // a v1 host needs no v2 hierarchy
		case parent == "":
			return nil, fmt.Errorf("the cgroup %s:%s of this process is not mounted", group.Controllers, group.Path)
		case !v1:
			if parent, err = delegator(top, parent); err != nil {
				return nil, err
			}
		}
		at := len(plan)
		if !v1 || group.Has("freezer") {
			at, canFreeze = 0, true
		}
		plan = slices.Insert(plan, at, cgroup{Dir: filepath.Join(parent, name), V2: v2})
	}
	if !canFreeze {
		return nil, errors.New("this host has neither cgroup v2 nor v1's freezer")
	}
	return plan, nil
}

// locate returns a hierarchy's mount point and a group's directory, or nothing.
func locate(group pid1.Cgroup, mounts []*mountinfo.Info) (top, dir string) {
	first, _, _ := strings.Cut(group.Controllers, ",")
	for _, m := range mounts {
		same := m.FSType == "cgroup2" && first == "" ||
			m.FSType == "cgroup" && slices.Contains(strings.Split(m.VFSOptions, ","), first)
		if rel, err := filepath.Rel(m.Root, group.Path); same && err == nil && filepath.IsLocal(rel) {
			return m.Mountpoint, filepath.Join(m.Mountpoint, rel)
		}
	}
	return "", ""
}

// delegator returns the nearest v2 group, from dir up to top, whose children
// get the controllers that pods need. One that holds processes never does.
func delegator(top, dir string) (string, error) {
	const control = "cgroup.subtree_control"
	for ; ; dir = filepath.Dir(dir) {
		data, err := os.ReadFile(filepath.Join(dir, control))
		if err != nil {
			return "", err
		}
		enabled := strings.Fields(string(data))
		if slices.Contains(enabled, "cpu") && slices.Contains(enabled, "memory") && slices.Contains(enabled, "pids") {
			return dir, nil
		}
		if dir == top {
			break
		}
	}
	if err := os.WriteFile(filepath.Join(top, control), []byte("+cpu +memory +pids"), 0); err != nil {
		return "", fmt.Errorf("no cgroup above this process hands down the cpu, memory and pids controllers: %w", err)
	}
	return top, nil
}

func (g cgroup) create() error {
	if err := os.Mkdir(g.Dir, 0o755); err != nil || g.V2 {
		return err
	}
	// A v1 cpuset takes no process until it has processors and memory.
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(filepath.Dir(g.Dir), name))
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(g.Dir, name), value, 0); err != nil {
			return err
		}
	}
	return nil
}

// tree returns the group and all beneath it, parents first. Groups come and go
// with pods, so one that cannot be read counts as gone.
func (g cgroup) tree() (dirs []string) {
	_ = filepath.WalkDir(g.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// members returns the processes of one group, which may have just gone.
func members(dir string) (pids []int) {
	data, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	for field := range strings.FieldsSeq(string(data)) {
		if pid, err := strconv.Atoi(field); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// remove removes the group and all beneath it. It fails with EBUSY while any
// holds a process.
func (g cgroup) remove() error {
	for _, dir := range slices.Backward(g.tree()) {
		if err := unix.Rmdir(dir); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("removing the cgroup %s: %w", dir, err)
		}
	}
	return nil
}

// setFrozen asks the kernel to freeze or thaw the group; frozen says when it has.
func (g cgroup) setFrozen(frozen bool) error {
	file, values := "freezer.state", map[bool]string{true: "FROZEN", false: "THAWED"}
	if g.V2 {
		file, values = "cgroup.freeze", map[bool]string{true: "1", false: "0"}
	}
	return os.WriteFile(filepath.Join(g.Dir, file), []byte(values[frozen]), 0)
}

func (g cgroup) frozen() bool {
	file, mark := "freezer.state", "FROZEN"
	if g.V2 {
		file, mark = "cgroup.events", "frozen 1"
	}
	data, _ := os.ReadFile(filepath.Join(g.Dir, file)) // what is gone is not frozen
	return strings.Contains(string(data), mark)
}
