package worker

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/google/nftables"
	"github.com/moby/sys/mountinfo"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func mountTmpfs(t *testing.T, dir string) {
	must(t, os.MkdirAll(dir, 0o755))
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
}

// startIdle starts a process from path that lasts until it is killed or the test ends.
func startIdle(t *testing.T, path string) *os.Process {
	cmd := exec.Command(path)
	cmd.Args[0] = "bystander"
	stdin, err := cmd.StdinPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _ = errors.Join(stdin.Close(), cmd.Wait()) })
	return cmd.Process
}

func hasExited(t *testing.T, p *os.Process) bool {
	var info unix.Siginfo
	must(t, unix.Waitid(unix.P_PID, p.Pid, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil))
	return info.Signo != 0
}

func TestTeardownWaitsForABusyVolumeAndKeepsItsData(t *testing.T) {
	ctx := supervise(t)
	must(t, newWorker().configureContainerd())
	const volume, nested = kubeletRoot + "/pods/1/volumes/data", "/var/data/nested"
	must(t, os.MkdirAll(volume, 0o755))
	mountTmpfs(t, nested)
	must(t, os.WriteFile("/var/data/file", nil, 0o600))
	must(t, os.WriteFile(nested+"/file", nil, 0o600))
	must(t, unix.Mount("/var/data", volume, "", unix.MS_BIND|unix.MS_REC, ""))
	user, err := os.Open(volume + "/file")
	must(t, err)

	if err := Teardown(ctx); !errors.Is(err, unix.EBUSY) || !Remains() {
		t.Fatalf("with a busy volume: error %v, Remains %t", err, Remains())
	}
	must(t, user.Close())
	must(t, Teardown(ctx))
	if mounted, err := mountinfo.Mounted(volume); mounted || err != nil || Remains() {
		t.Errorf("with the volume free: mounted %t (%v), Remains %t", mounted, err, Remains())
	}
	if !exists("/var/data/file") || !exists(nested+"/file") {
		t.Error("data was deleted, or unmounted at its source")
	}
}

func TestTeardownRemovesOnlyWhatIsTheWorkers(t *testing.T) {
	ctx, w := supervise(t), newWorker()
	addLink(t, "veth0", "192.0.2.10/24")
	addLink(t, "veth0123abcd")
	must(t, w.configureCNI(1400))
	must(t, newWorker().configureContainerd())
	mountTmpfs(t, filepath.Join(containerdState, "orphan", "rootfs"))
	mountTmpfs(t, netnsDir+"/cni-1")

	var rules nftables.Conn
	for _, name := range []string{"kube-proxy", "cni_hostport", redirectTable, "other"} {
		rules.AddTable(&nftables.Table{Name: name, Family: nftables.TableFamilyIPv4})
		rules.AddTable(&nftables.Table{Name: name, Family: nftables.TableFamilyIPv6})
	}
	must(t, rules.Flush())
	self, err := os.ReadFile("/proc/self/exe")
	must(t, err)
	must(t, os.WriteFile(shimPath, self, 0o700))
	shim, other := startIdle(t, shimPath), startIdle(t, "/proc/self/exe")
	must(t, os.Chmod(shimPath, 0o600)) // containerd would ask it for its features
	t.Cleanup(func() { must(t, os.Remove(shimPath)) })

	for range 2 {
		must(t, Teardown(ctx))
	}

	if !hasExited(t, shim) || hasExited(t, other) {
		t.Errorf("exited: the shim %t, another process %t", hasExited(t, shim), hasExited(t, other))
	}
	for _, path := range []string{runDir, cniConfigFile, containerdState, netnsDir} {
		if exists(path) {
			t.Errorf("%s is left", path)
		}
	}
	tables, err := rules.ListTables()
	must(t, err)
	if len(tables) != 2 || tables[0].Name != "other" || tables[1].Name != "other" {
		t.Errorf("%d tables are left, want only the two others", len(tables))
	}
	if _, err := netlink.LinkByName("veth0123abcd"); err == nil {
		t.Error("a pod's link is left")
	}
	_, err = netlink.LinkByName("veth0")
	must(t, err)
}
