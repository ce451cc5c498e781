package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/network/nft"
)

const tableName = "metropolis-podnet"

// forward makes the node a router for its pods.
func (m *Mesh) forward(ctx context.Context) error {
	if err := m.refuseClusterRange(); err != nil {
		return err
	}
	if err := m.masquerade(ctx); err != nil {
		return fmt.Errorf("writing the nftables table %s: %w", tableName, err)
	}
	// The setting belongs to the network namespace, so a local node's host keeps its own.
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600); err != nil {
		return fmt.Errorf("turning on forwarding: %w", err)
	}
	return nil
}

// masquerade gives the node's address to what leaves the cluster, even for another node's address. It
// gives the Gateway address to what a Service has steered into the mesh from the node itself or from outside.
//
// It comes after kube-proxy, which must see the packets that it has marked to unmark them. Random ports
// keep connections that start together from racing for one.
func (m *Mesh) masquerade(ctx context.Context) error {
	return nft.Replace(ctx, tableName, fmt.Sprintf(`chain postrouting {
		type nat hook postrouting priority srcnat + 10
		ip saddr %[1]s ip daddr != %[2]s masquerade fully-random
		oifname %[3]q ip saddr != %[1]s masquerade fully-random
	}`, m.PodCIDR, m.ClusterCIDR, linkName))
}

// FreeBind listens on the Gateway address even while no link holds it.
func FreeBind() *net.ListenConfig {
	return &net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		var set error
		err := conn.Control(func(fd uintptr) { set = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) })
		return errors.Join(err, set)
	}}
}
