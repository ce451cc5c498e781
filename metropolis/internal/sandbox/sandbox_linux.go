// Package sandbox runs a package's tests in namespaces of their own, where root cannot touch the host.
package sandbox

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
)

// Namespaces is a set of kinds of namespace.
type Namespaces uintptr

// The kinds that a test can ask for.
const (
	Mounts    Namespaces = syscall.CLONE_NEWNS
	Network   Namespaces = syscall.CLONE_NEWNET
	Processes Namespaces = syscall.CLONE_NEWPID
)

// inside is the program's name once it is in the sandbox. Unlike a variable, no child inherits it.
const inside = "sandboxed"

// Inside reports whether Command started this process.
func Inside() bool { return os.Args[0] == inside }

// Command prepares another run of the tests' program in fresh namespaces, with flags after its own.
func Command(fresh Namespaces, flags ...string) *exec.Cmd {
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: slices.Concat([]string{inside}, os.Args[1:], flags),
		// Go makes the mounts private after an unshare, but only a clone can make a PID 1.
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags: uintptr(fresh & Processes), Unshareflags: uintptr(fresh &^ Processes), Pdeathsig: syscall.SIGKILL,
		},
	}
}

// Enter is for TestMain. It runs Command, and returns only in the process that this starts.
func Enter(fresh Namespaces, flags ...string) {
	if Inside() && (fresh&Processes == 0 || os.Getpid() == 1) {
		return
	}
	cmd := Command(fresh, flags...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "the tests, which need root for their namespaces:", err)
		os.Exit(1)
	}
	os.Exit(0)
}
