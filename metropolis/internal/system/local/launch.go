package local

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/pid1"
)

func (h Host) checkRootFS() error {
	if _, err := os.Stat(filepath.Join(h.RootFS, pid1.Executable)); err != nil {
		return fmt.Errorf("the nodes' root file system is missing (%w); build it with `make build`", err)
	}
	return nil
}

// launch starts a node's init in the cgroups that its record names.
func (c *Cluster) launch(n Node) error {
	bridge, err := c.ensureNetwork()
	if err != nil {
		return err
	}
	dir := c.nodeDir(n)
	if err := storage.RemoveTree(filepath.Join(dir, "root")); err != nil {
		return err
	}
	cmd, opened, err := c.initCommand(n)
	defer closeAll(opened)
	if err != nil {
		return err
	}
	host, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer host.Close()

	return start(cmd, func() error {
		if err := unix.Unshare(unix.CLONE_FS | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC); err != nil {
			return fmt.Errorf("making namespaces: %w", err)
		}
		unix.Umask(0)
		for _, step := range []func() error{
			func() error { return unix.Sethostname([]byte(n.Name())) },
			func() error { return c.plug(host, bridge, n) },
			func() error { return snapshot(c.host.RootFS, filepath.Join(dir, "root")) },
			func() error { return joinV1(n.Cgroups) },
			func() error { return enterRoot(dir) },
		} {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	})
}

// start starts cmd from a thread that prepare has changed.
func start(cmd *exec.Cmd, prepare func() error) error {
	err := onSpareThread(func() error {
		if err := prepare(); err != nil {
			return err
		}
		return cmd.Start()
	})
	if err == nil {
		// Reap it, should it exit before this process does. The console says why.
		go func() { _ = cmd.Wait() }()
	}
	return err
}

func closeAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close() // nothing was written through these copies
	}
}

// initCommand makes the node's cgroups, and opens what its init needs of the
// host. The caller closes those files, after an error too.
func (c *Cluster) initCommand(n Node) (cmd *exec.Cmd, opened []*os.File, err error) {
	console := c.consolePath(n)
	if err := os.Rename(console, console+".previous"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	output, outputErr := os.OpenFile(console, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	input, inputErr := os.Open(os.DevNull)
	opened = []*os.File{input, output}
	if err := errors.Join(inputErr, outputErr); err != nil {
		return nil, opened, err
	}
	attr := &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWCGROUP}
	for _, group := range n.Cgroups {
		if err := group.create(); err != nil {
			return nil, opened, err
		}
		if group.V2 {
			dir, err := os.Open(group.Dir)
			if err != nil {
				return nil, opened, err
			}
			opened = append(opened, dir)
			attr.UseCgroupFD, attr.CgroupFD = true, int(dir.Fd())
		}
	}
	// A file that this process inherited, such as a caller's lock or pipe, must
	// not live on in the node.
	if err := unix.CloseRange(3, ^uint(0), unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return nil, opened, fmt.Errorf("local clusters need Linux 5.11 or later: %w", err)
	}
	return &exec.Cmd{
		Path: pid1.Executable, Args: []string{"metropolis"}, Env: []string{"PATH=/usr/bin"},
		Stdin: input, Stdout: output, Stderr: output, SysProcAttr: attr,
	}, opened, nil
}

// onSpareThread runs f on a thread that ends with it. Namespaces, the root and
// v1 cgroups belong to a thread, so f can take on a node's and hand them to a
// child, with no helper program, and the rest of this process keeps the host's.
func onSpareThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- f()
			return
		}
		// The main thread cannot end. Hold it, so that the next try gets another.
		defer runtime.UnlockOSThread()
		result <- onSpareThread(f)
	}()
	return <-result
}

// joinV1 moves the calling thread alone, so that its child is born in the groups.
func joinV1(groups []cgroup) error {
	for _, group := range groups {
		if group.V2 {
			continue
		}
		if err := os.WriteFile(filepath.Join(group.Dir, "tasks"), []byte(strconv.Itoa(unix.Gettid())), 0); err != nil {
			return err
		}
	}
	return nil
}

// enterRoot makes a node's root that of the calling thread's mount namespace,
// which is then left with no other mount of the host's.
func enterRoot(dir string) error {
	root := filepath.Join(dir, "root")
	for _, m := range []struct {
		source, target string
		flags          uintptr
	}{
		{"", "/", unix.MS_REC | unix.MS_PRIVATE}, // first, so that nothing below reaches the host
		{root, root, unix.MS_BIND},
		{"", root, unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY},
		{dir + storage.StateDir, root + storage.StateDir, unix.MS_BIND},
		{dir + "/var", root + "/var", unix.MS_BIND},
		{"", root + "/var", unix.MS_BIND | unix.MS_REMOUNT}, // images need exec and suid, whatever the host's flags
	} {
		if err := unix.Mount(m.source, m.target, "", m.flags, ""); err != nil {
			return fmt.Errorf("mounting %s: %w", m.target, err)
		}
	}
	if err := unix.Chdir(root); err != nil {
		return fmt.Errorf("entering %s: %w", root, err)
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("making %s the root: %w", root, err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("detaching the host's root: %w", err)
	}
	return unix.Chdir("/")
}
