package machine

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// Power is a way for a machine to go down.
type Power string

// Reset erases the node's identity and data, and reboots.
const (
	Reboot   Power = "reboot"
	PowerOff Power = "power off"
	Reset    Power = "reset"
)

// powerFile tells Init what the next SIGTERM means. Without it, that is Reboot.
const powerFile = storage.RunDir + "/power"

const (
	unmountTimeout = 20 * time.Second
	// An erasure that is cut short is repeated by the next boot.
	eraseTimeout = 30 * time.Second
)

// initialPIDNamespace is the inode number that the kernel gives its own.
const initialPIDNamespace = 0xEFFFFFFC

// OnMetal reports whether this node has a kernel to itself, on hardware or in
// a virtual machine. It is false in namespaces, and anywhere outside a node.
func OnMetal() bool {
	namespace, _ := os.Readlink("/proc/self/ns/pid") // empty on error
	return namespace == fmt.Sprintf("pid:[%d]", initialPIDNamespace) && checkRoot() == nil
}

// RequestPower asks Init to take the machine down, and returns at once. The
// node process then gets SIGTERM, and has 90 seconds to exit.
func RequestPower(action Power) error {
	if !OnMetal() {
		return errors.New("this node shares its kernel with a host, and has no power of its own")
	}
	if action == Reset {
		if err := markReset(); err != nil {
			return err
		}
	}
	if err := storage.WriteDerived(powerFile, []byte(action)); err != nil {
		return err
	}
	return unix.Kill(1, unix.SIGTERM)
}

// markReset makes a reset outlast a power cut: the next boot completes it.
func markReset() error {
	b, err := openBootDisk()
	if err != nil {
		return err
	}
	return errors.Join(b.setStage(storedv1.Label_STAGE_RESET), b.file.Close())
}

func requestedPower() Power {
	action, _ := os.ReadFile(powerFile) // empty on error
	return cmp.Or(Power(action), Reboot)
}

// shutDown leaves the disk clean, as far as it can in time.
func (m *metal) shutDown() {
	m.stopStrays()
	m.stopStrays() // those that had to be killed hold their files until they are gone
	unmounted := make(chan error, 1)
	go func() { unmounted <- unmountDisk() }()
	var err error
	select {
	case err = <-unmounted:
	case <-time.After(unmountTimeout):
		err = fmt.Errorf("it took over %s", unmountTimeout)
	}
	if err != nil {
		m.say("going down without having unmounted everything: %s", printable(err.Error()))
	} else if requestedPower() == Reset {
		m.say("erasing the node")
		if err := m.disk.erase(); err != nil {
			m.say("the next boot will finish erasing: %v", err)
		}
	}
	m.say("going down: %s", requestedPower())
}

// unmountDisk sees to the node's own data first, since a pod's volume may hang
// on a server that is gone.
func unmountDisk() error {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		top, _, _ := strings.Cut(m.Mountpoint[1:], "/")
		return slices.Contains([]string{"", "dev", "proc", "sys", "tmp"}, top) || m.Mountpoint == "/run", false
	})
	if err != nil {
		return err
	}
	if dir, err := os.Open("/var"); err == nil {
		_, _ = unix.Syncfs(int(dir.Fd())), dir.Close()
	}
	_ = unix.Unmount(storage.StateDir, 0) // it is tried again below
	var failed error
	for _, m := range slices.Backward(mounts) {
		// These errors mean that it has gone already, with a peer.
		if err := unix.Unmount(m.Mountpoint, unix.MNT_FORCE); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
			failed = fmt.Errorf("%s: %w", m.Mountpoint, err)
			// A file system that is busy can still be left clean.
			_ = unix.Mount("", m.Mountpoint, "", unix.MS_REMOUNT|unix.MS_RDONLY, "")
		}
	}
	return failed
}

// cutPower does not return.
func (m *metal) cutPower(action Power) {
	m.watchdog.stop(action == PowerOff)
	command := unix.LINUX_REBOOT_CMD_RESTART
	if action == PowerOff {
		command = unix.LINUX_REBOOT_CMD_POWER_OFF
	}
	for ; ; time.Sleep(retryBoot) {
		m.say("the kernel refused to %s: %v", action, unix.Reboot(command))
	}
}
