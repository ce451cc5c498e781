package worker

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/kubernetes/kill"
	"metropolis.local/metropolis/internal/network/netdump"
	"metropolis.local/metropolis/internal/network/nft"
)

const (
	shimPath    = "/usr/bin/containerd-shim-runc-v2"
	netnsDir    = "/run/netns"
	cgroupRoot  = "/sys/fs/cgroup"
	killTimeout = 5 * time.Second
)

// podLinkName is how the ptp plugin names the node's end of a pod's veth.
var podLinkName = regexp.MustCompile(`^veth[0-9a-f]{8}$`)

// sweep removes what outlasts the pods: what the kubelet and kube-proxy made,
// and what containerd lost track of in a crash. A step that fails does not hold
// up the others.
func sweep() error {
	return errors.Join(
		killShims(),
		removeCgroups(),
		removePodLinks(),
		removeServiceRoute(),
		nft.Delete(redirectTable, haltTable, kubeProxyTable, "cni_hostport"),
		tearDownBuiltins(),
		unmountBeneath(kubeletRoot, containerdRoot, containerdState, netnsDir),
	)
}

func killShims() error {
	return kill.Matching(func(dir string) bool {
		exe, err := os.Readlink(filepath.Join(dir, "exe"))
		return err == nil && exe == shimPath
	}, killTimeout)
}

// removeCgroups removes the pods' cgroups: one tree on v2, one a controller on v1.
func removeCgroups() error {
	trees, err := filepath.Glob(cgroupRoot + "/*/kubepods")
	if err != nil {
		return err
	}
	var errs []error
	for _, tree := range append(trees, cgroupRoot+"/kubepods") {
		errs = append(errs, removeCgroup(tree))
	}
	return errors.Join(errs...)
}

// removeCgroup removes a cgroup, those beneath it, and their processes.
func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeCgroup(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	members, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	if err != nil {
		return err
	}
	for member := range strings.FieldsSeq(string(members)) {
		// A process outside this PID namespace is listed as 0.
		if pid, err := strconv.Atoi(member); err == nil && pid > 0 {
			if err := kill.Process(pid, killTimeout); err != nil {
				return err
			}
		}
	}
	return os.Remove(dir)
}

// removePodLinks removes the pods' veths, and with them their routes.
func removePodLinks() error {
	links, err := netdump.Whole(netlink.LinkList)
	if err != nil {
		return fmt.Errorf("listing links: %w", err)
	}
	for _, link := range links {
		name := link.Attrs().Name
		if link.Type() != "veth" || !podLinkName.MatchString(name) {
			continue
		}
		// A link also goes by itself, some time after its pod's namespace.
		if err := netlink.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("removing link %s: %w", name, err)
		}
	}
	return nil
}

// unmountBeneath unmounts all that is beneath dirs. It never detaches lazily,
// which would report a volume as released while it is still being written.
func unmountBeneath(dirs ...string) error {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(m.Mountpoint, dir+"/") }), false
	})
	if err != nil {
		return fmt.Errorf("listing mounts: %w", err)
	}
	// Or unmounting inside a bind mount would unmount in its source as well.
	for _, m := range mounts {
		if err := unix.Mount("", m.Mountpoint, "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil && !notMounted(err) {
			return fmt.Errorf("making %s private: %w", m.Mountpoint, err)
		}
	}
	slices.SortFunc(mounts, func(a, b *mountinfo.Info) int { return cmp.Compare(b.Mountpoint, a.Mountpoint) })
	var errs []error
	for _, m := range mounts {
		if err := unix.Unmount(m.Mountpoint, unix.UMOUNT_NOFOLLOW); err != nil {
			errs = append(errs, fmt.Errorf("unmounting %s: %w", m.Mountpoint, err))
		}
	}
	return errors.Join(errs...)
}

// notMounted reports whether err is that of a mount point hidden by a later mount.
func notMounted(err error) bool { return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) }
