// Package kill ends processes that outlived the one that started them, and waits until they have
// let go of their devices, mounts and cgroups.
package kill

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Matching ends each process whose directory in /proc matches, and gives each the timeout.
func Matching(match func(dir string) bool, timeout time.Duration) error {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return err
	}
	var errs []error
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && match(filepath.Join("/proc", entry.Name())) {
			errs = append(errs, Process(pid, timeout))
		}
	}
	return errors.Join(errs...)
}

// Process ends one process, which may have gone already.
func Process(pid int, timeout time.Duration) error {
	fd, err := unix.PidfdOpen(pid, 0)
	if err == nil {
		defer func() { _ = unix.Close(fd) }()
		err = unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0)
	}
	for err == nil || errors.Is(err, unix.EINTR) {
		var exited int
		if exited, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(timeout.Milliseconds())); exited > 0 {
			return nil
		} else if err == nil {
			return fmt.Errorf("process %d is still there %s after SIGKILL", pid, timeout)
		}
	}
	if errors.Is(err, unix.ESRCH) {
		return nil
	}
	return fmt.Errorf("killing process %d: %w", pid, err)
}
