package mesh

import (
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const tableName = "metropolis-podnet"

// forward makes the node a router for its pods.
func (m *Mesh) forward() error {
	if err := m.refuseClusterRange(); err != nil {
		return err
	}
	if err := m.masquerade(); err != nil {
		return fmt.Errorf("writing the nftables table %s: %w", tableName, err)
	}
	// The setting belongs to the network namespace, so a local node's host keeps its own.
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600); err != nil {
		return fmt.Errorf("turning on forwarding: %w", err)
	}
	return nil
}

// masquerade replaces the table, in one transaction, with these two rules:
//
//	ip saddr PodCIDR ip daddr != ClusterCIDR masquerade fully-random
//	oifname "podnet" ip saddr != PodCIDR masquerade fully-random
//
// The first gives the node's address to what leaves the cluster, even for
// another node's address. The second gives the Gateway address to what a
// Service has steered into the mesh from the node itself or from outside.
func (m *Mesh) masquerade() error {
	conn, err := nftables.New()
	if err != nil {
		return err
	}
	table := &nftables.Table{Family: nftables.TableFamilyIPv4, Name: tableName}
	conn.AddTable(table) // A table that does not exist cannot be deleted.
	conn.DelTable(table)
	conn.AddTable(table)
	chain := conn.AddChain(&nftables.Chain{
		Table:   table,
		Name:    "postrouting",
		Type:    nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPostrouting,
		// After kube-proxy, which must see the packets it has marked to unmark them.
		Priority: nftables.ChainPriorityRef(*nftables.ChainPriorityNATSource + 10),
	})
	for _, match := range [][]expr.Any{
		slices.Concat(matchAddress(source, expr.CmpOpEq, m.PodCIDR), matchAddress(destination, expr.CmpOpNeq, m.ClusterCIDR)),
		slices.Concat(matchOutput(linkName), matchAddress(source, expr.CmpOpNeq, m.PodCIDR)),
	} {
		// Random ports keep connections that start together from racing for one.
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(match, &expr.Masq{FullyRandom: true})})
	}
	return conn.Flush()
}

// The offsets of the addresses in an IPv4 header.
const (
	source      = 12
	destination = 16
)

func matchAddress(offset uint32, op expr.CmpOp, prefix netip.Prefix) []expr.Any {
	n := ipNet(prefix)
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: n.Mask, Xor: make([]byte, 4)},
		&expr.Cmp{Register: 1, Op: op, Data: n.IP},
	}
}

func matchOutput(link string) []expr.Any {
	name := make([]byte, unix.IFNAMSIZ)
	copy(name, link)
	return []expr.Any{
		&expr.Meta{Register: 1, Key: expr.MetaKeyOIFNAME},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: name},
	}
}
