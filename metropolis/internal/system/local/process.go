package local

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// process is a hold on a node's init that no recycled pid can take over.
type process struct{ pid, fd int }

// findInit returns a node's init, or nil if the node is stopped. The caller
// closes it.
func findInit(n Node) (*process, error) {
	if len(n.Cgroups) == 0 {
		return nil, nil
	}
	if p, err := searchInit(n); p != nil || err != nil {
		return p, err
	}
	// Under v2 an init moves to a leaf, once, and can slip past one search.
	return searchInit(n)
}

func searchInit(n Node) (*process, error) {
	depth := len(namespacePids(os.Getpid()))
	isInit := func(pid int) bool {
		pids := namespacePids(pid)
		return len(pids) == depth+1 && pids[depth] == "1"
	}
	for _, dir := range n.Cgroups[0].tree() {
		pids := members(dir)
		i := slices.IndexFunc(pids, isInit)
		if i < 0 {
			continue
		}
		fd, err := unix.PidfdOpen(pids[i], 0)
		if errors.Is(err, unix.ESRCH) {
			return nil, nil
		} else if err != nil {
			return nil, fmt.Errorf("opening the init of %s: %w", n.Name(), err)
		}
		// The pid may have been recycled before it was opened, so look again.
		p := &process{pid: pids[i], fd: fd}
		if slices.Contains(members(dir), p.pid) && isInit(p.pid) && !p.exited(0) {
			return p, nil
		}
		p.close()
	}
	return nil, nil
}

// namespacePids returns a process's pid in each namespace that it is in,
// outermost first, or nothing if it is gone.
func namespacePids(pid int) []string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "\nNSpid:")
	line, _, _ := strings.Cut(rest, "\n")
	return strings.Fields(line)
}

func (p *process) signal(signal unix.Signal) error {
	if err := unix.PidfdSendSignal(p.fd, signal, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("signalling process %d: %w", p.pid, err)
	}
	return nil
}

// exited waits at most timeout for the init to exit, which it does only after
// every other process of its node.
func (p *process) exited(timeout time.Duration) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
	return ready > 0
}

func (p *process) close() { _ = unix.Close(p.fd) } // nothing was written
