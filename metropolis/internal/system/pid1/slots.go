package pid1

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/slots"
	"metropolis.local/metropolis/internal/version"
)

const (
	// slotFile is where Init names the slot that has booted.
	slotFile = storage.RunDir + "/slot"
	// localSlots are those of a node in namespaces.
	localSlots slots.Directory = "/var/lib/metropolis/slots"
	// systemd-boot sets this when it boots an entry that counts its tries.
	bootCountVariable = "/sys/firmware/efi/efivars/LoaderBootCountPath-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
)

// noteSlot finds out what systemd-boot has picked.
func (m *metal) noteSlot() error {
	arguments, err := os.ReadFile("/proc/cmdline")
	if err != nil {
		return err
	}
	slot := slots.A
	if slices.Contains(strings.Fields(string(arguments)), "metropolis_root=root-b") {
		slot = slots.B
	}
	_, err = os.Stat(bootCountVariable)
	return m.begin(slot, err == nil)
}

// bootSlot is the boot loader of a node in namespaces. Init itself stays the launcher's, and so can
// fall back from a slot whose program does not even start.
func (p *initProcess) bootSlot() error {
	slot, trial, err := localSlots.Boot(version.Running())
	if err != nil {
		return err
	}
	if p.usrMounted {
		if err := unix.Unmount("/usr", unix.MNT_DETACH); err != nil {
			return fmt.Errorf("leaving the last slot: %w", err)
		}
		p.usrMounted = false
	}
	if err := p.begin(slot, trial); err != nil {
		return err
	}
	usr := localSlots.Usr(slot)
	if usr == "" {
		return nil
	}
	if err := apply(bind(usr, "/usr")); err != nil {
		return err
	}
	p.usrMounted = true
	// It must not be a peer of /var, or what is mounted on it would turn up inside the slot.
	return errors.Join(
		apply(mount{target: "/usr", flags: unix.MS_PRIVATE}, mount{target: "/usr", flags: unix.MS_SHARED}),
		apply(mount{target: "/usr", flags: unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY}),
		makeWritable(writableInUsr()...),
	)
}

func (p *initProcess) begin(slot slots.Slot, trial bool) error {
	if err := storage.WriteDerived(slotFile, []byte(slot)); err != nil {
		return err
	}
	if trial {
		return p.beginTrial(slot)
	}
	if err := os.Remove(onTrialFile); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
