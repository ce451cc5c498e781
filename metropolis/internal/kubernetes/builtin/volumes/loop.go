package volumes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// deviceDir holds a device file for each of this node's loop devices, and no other.
	deviceDir = "/dev/volumes"

	// attachAttempts bounds the race with other users of the kernel for a free device.
	attachAttempts = 64
)

// attach backs a free loop device with a file, and makes the device's file at
// path(number). The device detaches itself when it is neither open nor mounted.
func attach(backing *os.File, path func(number int) string) (*os.File, error) {
	if err := os.MkdirAll(deviceDir, 0o700); err != nil {
		return nil, err
	}
	control, err := openDevice(filepath.Join(deviceDir, ".control-"+strconv.Itoa(os.Getpid())), unix.S_IFCHR, 10, 237)
	if err != nil {
		return nil, fmt.Errorf("volumes need the kernel's loop driver: %w", err)
	}
	defer func() { _ = control.Close() }()
	if err := os.Remove(control.Name()); err != nil {
		return nil, err
	}
	for range attachAttempts {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("finding a free loop device: %w", err)
		}
		device, err := configure(number, path(number), backing)
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) {
			return device, err
		}
	}
	return nil, errors.New("other programs took every free loop device first")
}

func configure(number int, path string, backing *os.File) (*os.File, error) {
	text, err := os.ReadFile(fmt.Sprintf("/sys/block/loop%d/dev", number))
	if err != nil {
		return nil, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err != nil {
		return nil, fmt.Errorf("reading the numbers of loop%d: %w", number, err)
	}
	device, err := openDevice(path, unix.S_IFBLK, major, minor)
	if err != nil {
		return nil, err
	}
	// Direct I/O keeps data from being cached twice. The kernel drops it where it cannot work.
	config := unix.LoopConfig{Fd: uint32(backing.Fd()), Size: 512}
	config.Info.Flags = unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO
	if err := unix.IoctlLoopConfigure(int(device.Fd()), &config); err != nil {
		return nil, errors.Join(fmt.Errorf("attaching loop%d: %w", number, err), device.Close(), os.Remove(path))
	}
	return device, nil
}

// openDevice makes a device file, in place of any that is there, and opens it.
func openDevice(path string, kind, major, minor uint32) (*os.File, error) {
	if err := removeFile(path); err != nil {
		return nil, err
	}
	// The group may use it, as it may a machine's own disks.
	if err := unix.Mknod(path, kind|0o660, int(unix.Mkdev(major, minor))); err != nil {
		return nil, fmt.Errorf("making %s: %w", path, err)
	}
	device, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	return device, nil
}

// reopen opens the loop device at path if it is still backed by image. If not,
// its number may be another's by now: reopen removes path and returns fs.ErrNotExist.
func reopen(path, image string) (*os.File, error) {
	var file unix.Stat_t
	if err := unix.Stat(image, &file); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("examining %s: %w", image, err)
	}
	device, err := os.Open(path)
	if err == nil {
		var info *unix.LoopInfo64
		info, err = unix.IoctlLoopGetStatus64(int(device.Fd()))
		if err == nil && info.Device == file.Dev && info.Inode == file.Ino {
			return device, nil
		}
		_ = device.Close() // nothing was written
	}
	if err != nil && !errors.Is(err, unix.ENXIO) {
		return nil, err
	}
	if err := removeFile(path); err != nil {
		return nil, err
	}
	return nil, fs.ErrNotExist
}

func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
