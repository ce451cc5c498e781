package worker

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/supervisor"
)

const redirectTable = "metropolis-apiproxy"

// redirect sends the `kubernetes` Service to the apiproxy, which leaves a silent
// apiserver in seconds. While it is stopped, kube-proxy's own rules apply.
func (w *Worker) redirect(ctx context.Context) error {
	service := netip.AddrPortFrom(config.ServiceIP(w.Settings, 1), 443)
	if err := installRedirect(service, netip.AddrPortFrom(w.gateway(), ports.APIProxy)); err != nil {
		return fmt.Errorf("redirecting %s to the apiproxy: %w", service, err)
	}
	supervisor.Healthy(ctx)
	<-ctx.Done()
	return deleteTables(redirectTable)
}

// installRedirect replaces the table in one transaction.
func installRedirect(from, to netip.AddrPort) error {
	if !from.Addr().Is4() || !to.Addr().Is4() {
		return errors.New("only IPv4 is supported")
	}
	var conn nftables.Conn
	table := &nftables.Table{Name: redirectTable, Family: nftables.TableFamilyIPv4}
	conn.AddTable(table) // so that there is always one to delete
	conn.DelTable(table)
	conn.AddTable(table)
	for name, hook := range map[string]*nftables.ChainHook{
		"pods": nftables.ChainHookPrerouting,
		"host": nftables.ChainHookOutput,
	} {
		chain := conn.AddChain(&nftables.Chain{
			Name:    name,
			Table:   table,
			Type:    nftables.ChainTypeNAT,
			Hooknum: hook,
			// The first translation wins, and kube-proxy's are at dstnat.
			Priority: nftables.ChainPriorityRef(*nftables.ChainPriorityNATDest - 1),
		})
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: dnat(from, to)})
	}
	return conn.Flush()
}

// dnat is the rule "ip daddr FROM tcp dport PORT dnat to TO".
func dnat(from, to netip.AddrPort) []expr.Any {
	return append(matchTCP(from),
		&expr.Immediate{Register: 1, Data: to.Addr().AsSlice()},
		&expr.Immediate{Register: 2, Data: binary.BigEndian.AppendUint16(nil, to.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2, Specified: true},
	)
}

// matchTCP is "ip daddr ADDRESS tcp dport PORT".
func matchTCP(to netip.AddrPort) []expr.Any {
	const daddrOffset, dportOffset = 16, 2
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: daddrOffset, Len: 4},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: to.Addr().AsSlice()},
		&expr.Meta{Register: 1, Key: expr.MetaKeyL4PROTO},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: dportOffset, Len: 2},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: binary.BigEndian.AppendUint16(nil, to.Port())},
	}
}

// deleteTables deletes the tables of these names, in every family that has one.
func deleteTables(names ...string) error {
	var conn nftables.Conn
	tables, err := conn.ListTables()
	if err != nil {
		return fmt.Errorf("listing nftables tables: %w", err)
	}
	for _, table := range tables {
		if slices.Contains(names, table.Name) {
			conn.DelTable(table)
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("deleting nftables tables: %w", err)
	}
	return nil
}
