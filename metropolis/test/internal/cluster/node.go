package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/storage"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// Node is one boot of a local node, as `local list` shows it.
type Node struct {
	Cluster, Name, State string
	Address              netip.Addr
	PID                  int    // of its init, on the host; 0 if it is stopped
	Directory            string // holds its disks and its console
}

func (c *Cluster) nodes() (nodes []Node, err error) {
	text, err := c.TryMetroctl("local list -o json")
	if err == nil {
		err = json.Unmarshal([]byte(text), &nodes)
	}
	return nodes, err
}

// Node returns a node of the cluster that has the default name.
func (c *Cluster) Node(t *testing.T, name string) Node {
	t.Helper()
	return c.NodeOf(t, "local", name)
}

// NodeOf returns a node of any of the user's clusters.
func (c *Cluster) NodeOf(t *testing.T, cluster, name string) Node {
	t.Helper()
	nodes, err := c.nodes()
	Must(t, err)
	for _, n := range nodes {
		if n.Cluster == cluster && n.Name == name {
			return n
		}
	}
	t.Fatalf("the local cluster %s has no %s: %+v", cluster, name, nodes)
	return Node{}
}

// Init is the node's PID 1, through which its namespaces are reached.
func (n Node) Init() Process {
	return Process{Program: "metropolis", PID: 1, dir: fmt.Sprint("/proc/", n.PID)}
}

// Path returns where the host sees a file of the running node. The path must not lead through an
// absolute link, which would be followed from the host's root.
func (n Node) Path(path string) string { return filepath.Join(n.Init().dir, "root", path) }

// Disk returns where the host keeps a file under the node's /state or /var.
func (n Node) Disk(path string) string { return filepath.Join(n.Directory, path) }

func (n Node) console() string {
	data, err := os.ReadFile(filepath.Join(n.Directory, "console.log"))
	if err != nil {
		return err.Error()
	}
	return string(data)
}

// AwaitConsole waits until the console of the node's latest boot shows all the parts.
func (n Node) AwaitConsole(t *testing.T, parts ...string) {
	t.Helper()
	Eventually(t, "the console of "+n.Name, func() error { return Contains(n.console(), parts...) })
}

// Nft runs the node's own nft in the node's network, and returns what it prints.
func (n Node) Nft(t *testing.T, commands string) string {
	t.Helper()
	cmd := exec.Command("/usr/bin/nft", commands)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Chroot: n.Path("/")}
	var output []byte
	err := n.Init().InNetwork(func() (err error) {
		output, err = cmd.CombinedOutput()
		return err
	})
	if err != nil {
		t.Fatalf("nft %q on %s: %v\n%s", commands, n.Name, err, output)
	}
	return string(output)
}

// Drop silently drops the packets that reach the node from outside and fit an nft match, until
// undo or the end of this boot.
func (n Node) Drop(t *testing.T, matches ...string) (undo func()) {
	t.Helper()
	commands := "add table inet fault; add chain inet fault incoming { type filter hook input priority 0; }"
	for _, match := range matches {
		commands += `; add rule inet fault incoming iifname "eth0" ` + match + " drop"
	}
	n.Nft(t, commands)
	return func() { n.Nft(t, "delete table inet fault") }
}

// Holds reports whether the node's kernel has an address.
func (n Node) Holds(t *testing.T, address netip.Addr) (holds bool) {
	t.Helper()
	Must(t, n.Init().InNetwork(func() error {
		all, err := net.InterfaceAddrs()
		for _, a := range all {
			holds = holds || strings.HasPrefix(a.String(), address.String()+"/")
		}
		return err
	}))
	return holds
}

// SpareAddress returns an address of the node's subnet that is free, and is no other node's spare.
func (n Node) SpareAddress() netip.Addr {
	bytes := n.Address.As4()
	bytes[3] += 50
	return netip.AddrFrom4(bytes)
}

// Readdress gives the running node another address, as a new DHCP lease would.
func (n Node) Readdress(t *testing.T, to netip.Addr) {
	t.Helper()
	onLink := func(a netip.Addr) *netlink.Addr {
		return &netlink.Addr{IPNet: &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(24, 32)}}
	}
	Must(t, n.Init().InNetwork(func() error {
		link, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		return errors.Join(netlink.AddrAdd(link, onLink(to)), netlink.AddrDel(link, onLink(n.Address)))
	}))
}

// Reinstall empties a local node's disks, and boots it with a ticket, under any name. It does not
// judge the boot, which the cluster may refuse.
func (c *Cluster) Reinstall(t *testing.T, machine, name, ticket string) Node {
	t.Helper()
	c.install(t, machine, &storedv1.Parameters{Name: name, Enrolment: &storedv1.Parameters_Ticket{Ticket: ticket}})
	// A refusal can come just before this command returns, or just after.
	if _, err := c.TryMetroctl("local start", machine); err != nil {
		Must(t, Contains(err.Error(), "failed to boot"))
	}
	return c.Node(t, machine)
}

// install kills a local node, and leaves nothing on its disks but parameters.
func (c *Cluster) install(t *testing.T, machine string, parameters *storedv1.Parameters) {
	t.Helper()
	c.Metroctl(t, "local kill", machine)
	n := c.Node(t, machine)
	n.Erase(t)
	Must(t, storage.Save(n.Disk(storage.ParametersFile), parameters))
}

// Erase empties the disks of a stopped node.
func (n Node) Erase(t *testing.T) {
	t.Helper()
	for _, disk := range []string{n.Disk(storage.StateDir), n.Disk("/var")} {
		Must(t, storage.RemoveTree(disk))
		Must(t, os.Mkdir(disk, 0o755))
	}
}

// RestartOnMounts stops a node, runs a script that mounts something over its disks, and starts it. Only
// this boot ever sees the mounts. The script has the node's directory in $node, and an empty one in $work.
func (c *Cluster) RestartOnMounts(t *testing.T, name, script string) {
	t.Helper()
	c.Metroctl(t, "local stop", name)
	start := c.MetroctlCommand(t.Context(), "local start", name)
	cmd := exec.Command("/bin/sh", append([]string{"-ec", script + "\n" + `exec "$@"`, "sh"}, start.Args...)...)
	cmd.Env = append(start.Env, "node="+c.Node(t, name).Directory, "work="+t.TempDir())
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("starting %s on other disks: %v\n%s", name, err, output)
	}
}

// BridgeAddress returns where the nodes reach a server of the test's.
func (c *Cluster) BridgeAddress(t *testing.T) net.IP {
	t.Helper()
	route, err := net.Dial("udp", net.JoinHostPort(c.Node(t, "node-1").Address.String(), "9")) // sends nothing
	Must(t, err)
	defer route.Close()
	return route.LocalAddr().(*net.UDPAddr).IP
}
