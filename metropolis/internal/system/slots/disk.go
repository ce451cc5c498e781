package slots

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/system/bundle"
)

// Disk is a machine's slots, by their devices.
type Disk struct {
	Boot  string
	Roots map[Slot]string
}

// open mounts the boot partition on no directory. So no pod can see it, and it is unmounted when the
// result is closed or this process dies.
func (d Disk) open() (*os.Root, error) {
	fat, err := unix.Fsopen("vfat", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fat)
	if err := errors.Join(unix.FsconfigSetString(fat, "source", d.Boot), unix.FsconfigCreate(fat)); err != nil {
		return nil, fmt.Errorf("mounting %s: %w", d.Boot, err)
	}
	mount, err := unix.Fsmount(fat, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOATIME)
	if err != nil {
		return nil, fmt.Errorf("mounting %s: %w", d.Boot, err)
	}
	defer unix.Close(mount)
	return os.OpenRoot(fmt.Sprint("/proc/self/fd/", mount))
}

func (d Disk) writeRoot(slot Slot, b *bundle.Bundle) error {
	// With O_EXCL, the kernel refuses a device that is mounted.
	f, err := os.OpenFile(d.Roots[slot], os.O_RDWR|os.O_EXCL, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	room, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if size := b.Part(bundle.Root).Size(); size > room {
		return fmt.Errorf("the root file system takes %d MiB, and a slot holds %d", size>>20, room>>20)
	}
	return writeChecked(f, b, bundle.Root)
}
