package faults

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/test/internal/cluster"
)

// machine is what outlasts a node's boots, and even its identity.
type machine struct {
	// address is read by the traffic. A machine that moves swaps it with spare.
	address atomic.Pointer[netip.Addr]
	spare   netip.Addr
	// smallDisk holds /state open while that is a tmpfs, which would otherwise end with the node.
	smallDisk *os.File
}

const etcdDatabase = "etcd/*/member/snap/db"

// stateFile returns the one file in a node's /state that a pattern matches.
func stateFile(t *testing.T, node cluster.Node, pattern string) string {
	t.Helper()
	paths, err := filepath.Glob(node.Disk(storage.StateDir + "/" + pattern))
	if len(paths) != 1 {
		t.Fatalf("%s has %q for %s: %v", node.Name, paths, pattern, err)
	}
	return paths[0]
}

func everyNode() []string { return slices.Concat(pool, workers) }

func (r *run) findMachines() {
	r.machines = map[string]*machine{}
	for _, name := range everyNode() {
		node := r.Node(r.t, name)
		r.machines[name] = &machine{spare: node.SpareAddress()}
		r.machines[name].address.Store(&node.Address)
	}
}

func (r *run) kill(names ...string) {
	r.Metroctl(r.t, "local kill", names...)
	for _, name := range names {
		delete(r.pods, name)
		if m := r.machines[name]; m.smallDisk != nil {
			state := r.Node(r.t, name).Disk(storage.StateDir)
			r.must(storage.RemoveTree(state))
			r.shell(exec.Command("cp", "-a", fmt.Sprintf("/proc/%d/fd/%d/.", os.Getpid(), m.smallDisk.Fd()), state))
			r.must(m.smallDisk.Close())
			m.smallDisk = nil
		}
	}
}

func (r *run) start(names ...string) { r.Metroctl(r.t, "local start --no-wait", names...) }

func (r *run) startElsewhere(name string) {
	m := r.machines[name]
	to := m.spare
	m.spare = *m.address.Swap(&to)
	r.Metroctl(r.t, "local start", name, "--address", to.String())
}

// onSmallDisk puts the directory $1 on a tmpfs, and runs the rest of its arguments.
const onSmallDisk = `
cd "$1"
mount -t tmpfs -o size=768M,mode=755 small "$1"
cp -a . "$1"
shift
exec "$@"`

// startOnSmallDisk starts a stopped node with a /state that can be filled. Only the node sees the mount.
func (r *run) startOnSmallDisk(name string) {
	start := r.MetroctlCommand(r.t.Context(), "local start --no-wait", name)
	cmd := exec.Command("/bin/sh", slices.Concat([]string{"-ec", onSmallDisk, "sh", r.Node(r.t, name).Disk(storage.StateDir)}, start.Args)...)
	cmd.Env, cmd.SysProcAttr = start.Env, &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	r.shell(cmd)
	var err error
	r.machines[name].smallDisk, err = os.Open(r.Node(r.t, name).Path(storage.StateDir))
	r.must(err)
}

// fillSmallDisk takes the last block of a node's /state.
func (r *run) fillSmallDisk(name string) (free func()) {
	var disk unix.Statfs_t
	path := r.Node(r.t, name).Path(storage.StateDir)
	if err := unix.Statfs(path, &disk); err != nil || disk.Type != unix.TMPFS_MAGIC {
		r.t.Fatalf("%s is not on a small disk: %v", name, err)
	}
	filler, err := os.Create(path + "/filler")
	r.must(err)
	r.must(os.Remove(filler.Name()))
	for block := make([]byte, 1<<20); err == nil; {
		_, err = filler.Write(block)
	}
	if !errors.Is(err, unix.ENOSPC) {
		r.must(err)
	}
	return func() { r.must(filler.Close()) }
}

func (r *run) shell(cmd *exec.Cmd) {
	r.t.Helper()
	if output, err := cmd.CombinedOutput(); err != nil {
		r.t.Fatalf("%v: %v\n%s", cmd.Args, err, output)
	}
}
