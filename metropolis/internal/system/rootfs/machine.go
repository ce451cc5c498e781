//go:build linux

package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// A machine may boot with its clock years off, which is no damage to a disk.
const e2fsckConf = `[options]
	broken_system_clock = true
`

// An inode for every 16 KiB suits the many small files of container images.
const mke2fsConf = `[defaults]
	base_features = sparse_super,large_file,filetype,resize_inode,dir_index,ext_attr
	blocksize = 4096
	inode_size = 256
	inode_ratio = 16384
[fs_types]
	ext4 = {
		features = has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize
	}
	big = {
	}
	huge = {
	}
`

// addMachine adds to a node's root what it needs with a kernel of its own.
func (t tree) addMachine(kernel string) error {
	t.text("etc/e2fsck.conf", e2fsckConf)
	t.text("etc/mke2fs.conf", mke2fsConf)
	return errors.Join(
		t.hostProgram("e2fsprogs", "/sbin/e2fsck"),
		t.hostProgram("e2fsprogs", "/sbin/mke2fs"),
		t.addDrivers(filepath.Join(kernel, "node")),
	)
}

// addDrivers copies the modules and firmware in dir, and the program that loads them.
func (t tree) addDrivers(dir string) error {
	if err := t.hostProgram("kmod", "/sbin/modprobe"); err != nil {
		return err
	}
	return filepath.WalkDir(dir, func(source string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		return t.copy("usr/lib"+source[len(dir):], source, 0o644)
	})
}

// writeInitramfs makes the archive that the kernel starts from.
func writeInitramfs(file, programs, kernel string) error {
	t := newRoot()
	t.dirs("dev", "proc", "sys", "newroot")
	if err := errors.Join(
		t.copy("init", filepath.Join(programs, "initramfs"), 0o755),
		t.addDrivers(filepath.Join(kernel, "boot")),
	); err != nil {
		return err
	}
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, err := w.Write(t.cpio())
	if err := errors.Join(err, w.Close()); err != nil {
		return err
	}
	return os.WriteFile(file, compressed.Bytes(), 0o644)
}

// cpio returns the tree in the "newc" format, the only one that the kernel reads.
func (t tree) cpio() []byte {
	var archive []byte
	pad := func() { archive = append(archive, make([]byte, -len(archive)&3)...) }
	add := func(name string, mode uint32, data []byte) {
		archive = append(archive, "070701"...)
		// inode, mode, owner, group, links, time, size, four device numbers, name's size, checksum
		for _, field := range []int{0, int(mode), 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
			archive = fmt.Appendf(archive, "%08x", field)
		}
		archive = append(archive, name+"\x00"...)
		pad()
		archive = append(archive, data...)
		pad()
	}
	types := map[fs.FileMode]uint32{0: syscall.S_IFREG, fs.ModeDir: syscall.S_IFDIR, fs.ModeSymlink: syscall.S_IFLNK}
	for _, name := range t.names() {
		add(name, types[t[name].mode.Type()]|uint32(t[name].mode.Perm()), t[name].data)
	}
	add("TRAILER!!!", 0, nil)
	return archive
}
