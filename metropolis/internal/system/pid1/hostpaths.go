package pid1

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// writableInUsr are mounted again with each slot of a local node.
func writableInUsr() []string { return []string{"/usr/libexec/kubernetes", "/usr/local"} }

// WritableDirs are the parts of the read-only root that charts write to. /var backs them, and no
// program of the node's own is looked for in one.
func WritableDirs() []string {
	return slices.Concat([]string{
		"/data", "/home", "/media", "/mnt", "/opt", "/root", "/srv",
		"/etc/amazon", "/etc/cdi", "/etc/ceph", "/etc/cni", "/etc/iscsi", "/etc/kubernetes", "/etc/lvm", "/etc/multipath", "/etc/nvme",
	}, writableInUsr())
}

// prepareHostPaths makes those that charts mount with the type Directory, which nothing makes for them.
func prepareHostPaths() error {
	if err := makeWritable(WritableDirs()...); err != nil {
		return err
	}
	for _, dir := range []string{
		"/var/lib/kubelet/plugins", "/var/lib/kubelet/plugins_registry", "/var/lib/kubelet/device-plugins", "/var/lib/kubelet/pods",
		"/var/log/pods", "/var/log/containers", "/var/log/journal", "/var/lib/docker/containers", "/var/tmp",
		"/run/udev/data", "/run/lock", "/run/mount", "/run/log/journal",
		"/etc/cni/net.d", "/opt/cni/bin", "/etc/kubernetes/manifests",
	} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	if err := os.Symlink("../run", "/var/run"); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return os.Chmod("/var/tmp", 0o777|fs.ModeSticky)
}

func makeWritable(dirs ...string) error {
	for _, dir := range dirs {
		if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		backing := filepath.Join("/var/lib/writable", dir)
		if err := os.MkdirAll(backing, 0o755); err != nil {
			return err
		}
		if err := apply(bind(backing, dir)); err != nil {
			return err
		}
	}
	return nil
}
