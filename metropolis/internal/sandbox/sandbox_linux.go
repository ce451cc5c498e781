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

// Enter is for TestMain. It runs the tests' program again in fresh namespaces, with flags after its
// own, and returns only there.
func Enter(fresh Namespaces, flags ...string) {
	if os.Args[0] == inside && (fresh&Processes == 0 || os.Getpid() == 1) {
		return
	}
	cmd := &exec.Cmd{Path: "/proc/self/exe", Args: slices.Concat([]string{inside}, os.Args[1:], flags), Stdout: os.Stdout, Stderr: os.Stderr}
	// Go makes the mounts private after an unshare, but only a clone can make a PID 1.
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: uintptr(fresh & Processes), Unshareflags: uintptr(fresh &^ Processes), Pdeathsig: syscall.SIGKILL,
	}
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "the tests, which need root for their namespaces:", err)
		os.Exit(1)
	}
	os.Exit(0)
}
