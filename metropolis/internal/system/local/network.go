package local

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	nodeLink         = "eth0"
	forwardingSysctl = "/proc/sys/net/ipv4/ip_forward"
)

func (c *Cluster) bridgeName() string { return "metro" + c.ID }

func (c *Cluster) portName(n Node) string { return fmt.Sprintf("%s-%d", c.bridgeName(), n.Number) }

// hardwareAddress is fixed for a node, or the bridge as number 0, so that
// neighbours' caches stay right when it restarts.
func (c *Cluster) hardwareAddress(number int) net.HardwareAddr {
	id, _ := hex.DecodeString(c.ID) // checked when the record is read
	return net.HardwareAddr{0x02, id[0], id[1], id[2], 0, byte(number)}
}

// ensureNetwork makes what is missing of the host's side, as after a reboot,
// and returns the bridge.
func (c *Cluster) ensureNetwork() (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = c.bridgeName(), c.hardwareAddress(0)
	if err := netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs}); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("making the bridge %s: %w", attrs.Name, err)
	}
	bridge, err := netlink.LinkByName(attrs.Name)
	if err != nil {
		return nil, err
	}
	address := &net.IPNet{IP: c.hostAddress().AsSlice(), Mask: net.CIDRMask(subnetBits, 32)}
	if err := errors.Join(netlink.AddrReplace(bridge, &netlink.Addr{IPNet: address}), netlink.LinkSetUp(bridge)); err != nil {
		return nil, fmt.Errorf("configuring the bridge %s: %w", attrs.Name, err)
	}
	// By default, dialling a node just before its link is up costs a second.
	if err := os.WriteFile("/proc/sys/net/ipv4/neigh/"+attrs.Name+"/retrans_time_ms", []byte("100"), 0); err != nil {
		return nil, err
	}
	if err := c.installRules(); err != nil {
		return nil, fmt.Errorf("installing nftables rules: %w", err)
	}
	if c.Offline {
		return bridge, nil
	}
	return bridge, c.enableForwarding()
}

func (c *Cluster) removeNetwork() error {
	if err := c.removeRules(); err != nil {
		return fmt.Errorf("removing nftables rules: %w", err)
	}
	if err := removeLink(c.bridgeName()); err != nil || !c.OwnsForwarding {
		return err
	}
	if shared, err := c.othersOwnForwarding(); err != nil || shared {
		return err
	}
	return os.WriteFile(forwardingSysctl, []byte("0"), 0)
}

// enableForwarding makes the host a router. If it was not one before there were
// local clusters, the last of them turns that off again.
func (c *Cluster) enableForwarding() error {
	value, err := os.ReadFile(forwardingSysctl)
	if err != nil {
		return err
	}
	shared, err := c.othersOwnForwarding()
	if err != nil || !shared && string(value) != "0\n" {
		return err
	}
	c.OwnsForwarding = true
	if err := c.save(); err != nil {
		return err
	}
	return os.WriteFile(forwardingSysctl, []byte("1"), 0)
}

func (c *Cluster) othersOwnForwarding() (bool, error) {
	all, err := c.host.List()
	return slices.ContainsFunc(all, func(o *Cluster) bool { return o.ID != c.ID && o.OwnsForwarding }), err
}

// plug links the bridge to the calling thread's network namespace. The handle
// must be in the host's. The link vanishes with the namespace.
func (c *Cluster) plug(host *netlink.Handle, bridge netlink.Link, n Node) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MasterIndex, attrs.Flags = c.portName(n), bridge.Attrs().Index, net.FlagUp
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = nodeLink, c.hardwareAddress(n.Number), netlink.NsPid(unix.Gettid())
	if err := host.LinkAdd(veth); err != nil {
		return fmt.Errorf("making the link %s: %w", attrs.Name, err)
	}
	return nil
}

// Isolate drops all of a node's traffic, to and from the host too, until Heal
// or its next start. The node's link stays up, so it sees only silence.
func (c *Cluster) Isolate(name string) error {
	return c.changePort(name, netlink.LinkSetNoMaster)
}

// Heal undoes Isolate.
func (c *Cluster) Heal(name string) error {
	return c.changePort(name, func(port netlink.Link) error {
		bridge, err := netlink.LinkByName(c.bridgeName())
		if err != nil {
			return err
		}
		return netlink.LinkSetMaster(port, bridge)
	})
}

func (c *Cluster) changePort(name string, change func(netlink.Link) error) error {
	return c.change(name, func(n *Node) error {
		if err := c.requireRunning(n); err != nil {
			return err
		}
		port, err := netlink.LinkByName(c.portName(*n))
		if err == nil {
			err = change(port)
		}
		if err != nil {
			return fmt.Errorf("changing the link of %s: %w", name, err)
		}
		return nil
	})
}

func (c *Cluster) isolated(n Node) bool {
	port, err := netlink.LinkByName(c.portName(n))
	return err == nil && port.Attrs().MasterIndex == 0
}

func removeLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); err == nil || absent || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return fmt.Errorf("removing the link %s: %w", name, err)
}
