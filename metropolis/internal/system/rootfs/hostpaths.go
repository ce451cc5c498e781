//go:build linux

package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"metropolis.local/metropolis/internal/system/pid1"
)

// addHostPaths adds what charts mount from any Linux host. Elsewhere the runtime makes a path that is
// missing, which it cannot do on a read-only root.
func (t tree) addHostPaths() {
	for _, dir := range pid1.WritableDirs() {
		t.dirs(dir[1:])
	}
	t.dirs(
		// Agents that build probes for the kernel, or list packages.
		"boot", "usr/src", "usr/lib/modules", "usr/lib/firmware", "etc/apt", "etc/yum.repos.d", "etc/zypp", "etc/pki", "etc/rhsm",
		// Storage drivers.
		"etc/udev", "usr/lib/udev", "etc/selinux", "etc/modprobe.d",
		// Log shippers and auditors.
		"etc/systemd", "usr/lib/systemd", "etc/docker", "etc/containerd", "etc/ca-certificates", "usr/share/ca-certificates",
	)
	// Agents mount every distribution's, to find out which this is.
	for _, name := range []string{"lsb", "redhat", "fedora", "system"} {
		t.text("etc/"+name+"-release", "")
	}
	t.text("etc/timezone", "Etc/UTC\n")
	t.link("etc/localtime", "../usr/share/zoneinfo/Etc/UTC")
}

// hostTimeZones copies the zones, of which pods mount one as their /etc/localtime.
func (t tree) hostTimeZones() error {
	const dir = "/usr/share/zoneinfo"
	return advise("tzdata", filepath.WalkDir(dir, func(source string, d fs.DirEntry, err error) error {
		switch name := strings.TrimPrefix(source, dir+"/"); {
		case err != nil:
			return err
		case d.IsDir() && (name == "posix" || name == "right"):
			return fs.SkipDir
		case d.IsDir() || name == "localtime": // That is the builder's own.
			return nil
		case d.Type() == fs.ModeSymlink:
			target, err := os.Readlink(source)
			t.link(source[1:], target)
			return err
		}
		return t.copy(source[1:], source, 0o644)
	}))
}
