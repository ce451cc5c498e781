package volumes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"
)

const (
	dataDir = "/var/lib/metropolis/volumes"

	// reserve is the part of the disk that no volume gets. It is for etcd, and
	// keeps volumes from pushing the kubelet over its threshold for evictions.
	reserve = 1024 * mib

	// draftName is where a volume is made. No PersistentVolume's name starts with a dot.
	draftName = ".draft"
)

var (
	errNoSpace = errors.New("not enough space")
	errInUse   = errors.New("the volume is still in use")
)

// A store is the directory of a node's volumes, each a file named after its PersistentVolume.
type store struct {
	// mu is held across each operation on the files and their devices.
	mu sync.Mutex
}

func imagePath(name string) string  { return filepath.Join(dataDir, name) }
func devicePath(name string) string { return filepath.Join(deviceDir, name) }

// Exist reports whether this node holds any volume.
func Exist() bool {
	entries, _ := os.ReadDir(dataDir) // none on error
	return len(entries) > 0
}

// survey returns the volumes' sizes, and how much more they may take.
func (s *store) survey() (sizes map[string]int64, free int64, err error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(dataDir, &disk); err != nil {
		return nil, 0, fmt.Errorf("examining %s: %w", dataDir, err)
	}
	entries, err := os.ReadDir(dataDir)
	if err != nil {
		return nil, 0, err
	}
	sizes, free = map[string]int64{}, int64(disk.Bavail)*disk.Bsize-reserve
	for _, entry := range entries {
		if entry.Name() == draftName {
			continue
		}
		var file unix.Stat_t
		if err := unix.Stat(imagePath(entry.Name()), &file); err != nil {
			return nil, 0, fmt.Errorf("examining volume %s: %w", entry.Name(), err)
		}
		sizes[entry.Name()] = file.Size
		// Blocks that a pod has discarded are still its to write.
		free -= max(0, file.Size-file.Blocks*512)
	}
	return sizes, max(0, free), nil
}

// allocate makes a file at least size bytes long, and gives it all its blocks.
func (s *store) allocate(path string, size int64) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // synced below
	info, err := file.Stat()
	if err != nil {
		return err
	}
	_, free, err := s.survey()
	if err != nil {
		return err
	}
	if more := size - info.Size(); more > free {
		return fmt.Errorf("%w: the volume needs %s more, and this node has %s left for volumes", errNoSpace, quantity(more), quantity(free/mib*mib))
	}
	// On a full disk, a volume that has its size must still be usable.
	err = unix.Fallocate(int(file.Fd()), 0, 0, max(size, info.Size()))
	if err != nil && (size > info.Size() || !errors.Is(err, unix.ENOSPC)) {
		return errors.Join(fmt.Errorf("allocating %s: %w", quantity(size), err), file.Truncate(info.Size()))
	}
	return file.Sync()
}

func quantity(bytes int64) *resource.Quantity { return resource.NewQuantity(bytes, resource.BinarySI) }

// create makes a volume whole or not at all, so an existing one is never formatted.
func (s *store) create(name string, size int64, format bool) error {
	draft := imagePath(draftName)
	if err := removeFile(draft); err != nil {
		return err
	}
	if err := os.WriteFile(draft, nil, 0o600); err != nil {
		return err
	}
	defer func() { _ = os.Remove(draft) }() // gone already, on success
	if err := s.allocate(draft, size); err != nil {
		return err
	}
	if format {
		if err := makeFileSystem(draft); err != nil {
			return err
		}
	}
	if err := os.Rename(draft, imagePath(name)); err != nil {
		return err
	}
	return syncDataDir()
}

// makeFileSystem leaves the root empty and open to any user, as the directories are that other clusters give out.
// Databases refuse to start in one that has a lost+found.
func makeFileSystem(path string) error {
	if err := run("mke2fs", "-qF", "-t", "ext4", "-T", "default", "-b", "4096", "-m", "0", "-E", "nodiscard,lazy_itable_init=0", path); err != nil {
		return err
	}
	return errors.Join(run("debugfs", "-w", "-R", "rmdir lost+found", path), run("debugfs", "-w", "-R", "set_inode_field / mode 040777", path))
}

func syncDataDir() error {
	dir, err := os.Open(dataDir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// lock opens a volume's file, unless a loop device has it. A device keeps the
// lock for as long as it is attached, even one left from a boot that is still ending.
func lock(name string) (*os.File, error) {
	file, err := os.OpenFile(imagePath(name), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		return file, nil
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = errInUse
	}
	return nil, errors.Join(err, file.Close())
}

// open returns a volume's loop device. If there is none, it first makes the
// volume, or checks it and brings it to size.
func (s *store) open(name string, size int64, format bool) (*os.File, error) {
	if device, err := reopen(devicePath(name), imagePath(name)); !errors.Is(err, fs.ErrNotExist) {
		return device, err
	}
	if _, err := os.Stat(imagePath(name)); errors.Is(err, fs.ErrNotExist) {
		if err := s.create(name, size, format); err != nil {
			return nil, err
		}
	}
	image, err := lock(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = image.Close() }() // the device has its own reference
	// Lack of room to grow must not keep a pod from the data it has.
	if err := s.allocate(image.Name(), size); err != nil && !errors.Is(err, errNoSpace) {
		return nil, err
	}
	device, err := attach(image, func(int) string { return devicePath(name) })
	if err != nil || !format {
		return device, err
	}
	if err := checkAndGrow(device.Name()); err != nil {
		return nil, errors.Join(err, device.Close(), os.Remove(device.Name()))
	}
	return device, nil
}

// checkAndGrow readies a file system that is not mounted. It is quick when there is nothing to do.
func checkAndGrow(device string) error {
	const repaired = 1
	err := run("e2fsck", "-p", device)
	if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exit.ExitCode() != repaired) {
		return err
	}
	return run("resize2fs", "-f", device)
}

// grow enlarges a volume that is attached, and its device.
func (s *store) grow(name string, size int64) error {
	device, err := reopen(devicePath(name), imagePath(name))
	if err != nil {
		return fmt.Errorf("finding the volume's device: %w", err)
	}
	defer func() { _ = device.Close() }()
	if err := s.allocate(imagePath(name), size); err != nil {
		return err
	}
	return unix.IoctlSetInt(int(device.Fd()), unix.LOOP_SET_CAPACITY, 0)
}

// erase deletes a volume, or returns errInUse.
func erase(name string) error {
	image, err := lock(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(os.Remove(image.Name()), image.Close(), syncDataDir())
}

// prune removes the files of devices that have detached.
func (s *store) prune() error {
	entries, err := os.ReadDir(deviceDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		device, err := reopen(devicePath(entry.Name()), imagePath(entry.Name()))
		if err == nil {
			err = device.Close()
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// run takes no context: stopping one of these programs halfway could damage a volume.
func run(program string, args ...string) error {
	if output, err := exec.Command(program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", program, err, strings.Join(strings.Fields(string(output)), " "))
	}
	return nil
}
