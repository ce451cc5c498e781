package local

import (
	"bufio"
	"context"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

func TestNodeIsContained(t *testing.T) {
	c := newCluster(t, newHost(t), "a", true)
	n := bootNode(t, c)
	expect(t, n, "read", "/proc/1/cmdline", "metropolis")
	expect(t, n, "read", "/proc/sys/kernel/hostname", "node-1")
	expect(t, n, "read", "/etc/hosts", n.Address.String()+" node-1")
	expect(t, n, "write", "/etc/file", "read-only")
	for _, dir := range []string{"/etc/cni", "/var/lib/kubelet", "/var/run", "/state", "/tmp"} {
		expect(t, n, "write", dir+"/file", "ok")
	}
	for line := range strings.Lines(ask(n, "read", "/proc/self/mountinfo")) {
		if !strings.Contains(line, " shared:") {
			t.Errorf("a mount is not shared: %s", line)
		}
	}
	for line := range strings.Lines(ask(n, "read", "/proc/self/cgroup")) {
		if !strings.HasSuffix(line, ":/\n") && !strings.HasSuffix(line, ":/system\n") {
			t.Errorf("the node is not at the root of its cgroup namespace: %s", line)
		}
	}
	// Only looked at: a write through a missing shield would reach the host.
	for _, name := range []string{"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"} {
		expect(t, n, "read", "/proc/self/mounts", "tmpfs /proc/sys/"+name+" tmpfs rw")
	}
	must(t, filepath.WalkDir(fmt.Sprintf("/proc/%d/root/dev", status(t, c, n).PID), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type() == fs.ModeDevice {
			t.Errorf("the node has the disk %s", path)
		}
		return err
	}))

	must(t, os.RemoveAll(filepath.Join(c.host.RootFS, "state")))
	expect(t, n, "read", "/state/file", "7")
}

func TestNodeLife(t *testing.T) {
	c := newCluster(t, newHost(t), "a", true)
	n := bootNode(t, c)
	name, id := n.Name(), ask(n, "read", "/etc/machine-id")
	expect(t, n, "write", "/state/file", "ok")

	t.Run("a pod outlives a crash of the node process", func(t *testing.T) {
		expect(t, n, "pod", "", "ok")
		eventually(t, "the pod", func() bool { return slices.Contains(c.console(n), "pod started") })
		before, init := ask(n, "pid", ""), status(t, c, n).PID
		ask(n, "crash", "")
		awaitAddress(t, n)
		must(t, c.Start(name))
		if ask(n, "pid", "") == before || status(t, c, n).PID != init {
			t.Error("want a new node process under the same init")
		}
	})
	t.Run("a frozen node is silent until thawed", func(t *testing.T) {
		must(t, c.Freeze(name))
		if got := status(t, c, n).State; got != Frozen {
			t.Errorf("the state is %s", got)
		}
		expect(t, n, "pid", "", "no answer")
		must(t, c.Thaw(name))
		awaitAddress(t, n)
	})
	t.Run("stop ends the node process, then the pod", func(t *testing.T) {
		must(t, c.Freeze(name))
		must(t, c.Stop(t.Context(), name))
		must(t, c.Stop(t.Context(), name))
		if lines := c.console(n); !slices.Contains(lines, "node stopped") || !slices.Contains(lines, "pod stopped last") {
			t.Errorf("the console is %q", lines)
		}
		wantError(t, c.Freeze(name), "is stopped")
	})
	t.Run("it comes back elsewhere with its data", func(t *testing.T) {
		wantError(t, c.Move(name, c.APIAddress), "API address")
		wantError(t, c.Move(name, c.hostAddress()), "not free")
		n.Address = nthAddress(c.Subnet, 99)
		must(t, c.Move(name, n.Address))
		must(t, c.Start(name))
		awaitAddress(t, n)
		expect(t, n, "read", "/state/file", "7")
		expect(t, n, "read", "/etc/machine-id", id)
		wantError(t, c.Move(name, n.Address.Next()), "is running")
	})
	t.Run("kill ends a frozen node with cgroups of its own", func(t *testing.T) {
		must(t, os.MkdirAll(filepath.Join(c.Nodes[0].Cgroups[0].Dir, "kubepods", "pod"), 0o755))
		must(t, c.Freeze(name))
		must(t, c.Kill(name))
		if got := status(t, c, n); got.State != Stopped || got.PID != 0 || slices.Contains(c.console(n), "node stopped") {
			t.Errorf("the status is %+v, and the console %q", got, c.console(n))
		}
	})
	t.Run("erase leaves it blank", func(t *testing.T) {
		must(t, c.Erase(name))
		wantError(t, c.Start(name), "is blank")
		must(t, c.Provision(name, &storedv1.Parameters{}))
		must(t, c.Start(name))
		awaitAddress(t, n)
		expect(t, n, "read", "/state/file", "no such file")
	})
}

func TestWatchGivesTheCause(t *testing.T) {
	c := newCluster(t, newHost(t), "a", true)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	wantError(t, c.Watch(ctx, startNode(t, c, "fail").Name()), "node-1 failed to boot: the ticket is bad")
	wantError(t, c.Watch(ctx, startNode(t, c, "panic").Name()), "node-2 keeps crashing: out of cheese")

	must(t, os.Remove(filepath.Join(c.host.RootFS, "etc/hosts")))
	wantError(t, c.Watch(ctx, startNode(t, c, "").Name()), "not a Metropolis root file system")
}

func TestDestroyAfterKilledLauncher(t *testing.T) {
	h := newHost(t)
	random := rand.New(rand.NewPCG(1, 2))
	for range 15 {
		launcher := self("launcher", h.Dir, h.RootFS)
		launcher.Stdout = nil
		output, err := launcher.StdoutPipe()
		must(t, err)
		must(t, launcher.Start())
		_, err = bufio.NewReader(output).ReadString('\n')
		time.Sleep(time.Duration(random.Int64N(int64(150 * time.Millisecond)))) // chooses the step that is cut short
		must(t, launcher.Process.Kill())
		wantError(t, launcher.Wait(), "killed")
		must(t, err)
		destroyAll(t, h)
	}
}

func TestForeignCgroupIsLeftAlone(t *testing.T) {
	c := newCluster(t, newHost(t), "a", true)
	foreign := t.TempDir()
	c.Nodes = []Node{{Number: 1, Cgroups: []cgroup{{Dir: foreign}}}}
	must(t, c.save())
	wantError(t, c.Kill("node-1"), "is not its cgroup")
	_, err := os.Stat(foreign)
	must(t, err)
	c.Nodes = nil
	must(t, c.save())
}

func TestDelegator(t *testing.T) {
	top := t.TempDir()
	for dir, controllers := range map[string]string{"": "cpu memory pids", "a": "cpu io memory pids", "a/b": "memory pids", "a/b/c": ""} {
		must(t, os.MkdirAll(filepath.Join(top, dir), 0o755))
		must(t, os.WriteFile(filepath.Join(top, dir, "cgroup.subtree_control"), []byte(controllers+"\n"), 0o644))
	}
	if got, err := delegator(top, filepath.Join(top, "a/b/c")); err != nil || got != filepath.Join(top, "a") {
		t.Errorf("got %s, %v", got, err)
	}
}
