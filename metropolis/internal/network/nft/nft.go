// Package nft writes the node's nftables rules, as the text that `nft list ruleset` shows. Each
// owner has a table of its own, and each change is one transaction.
package nft

import (
	"context"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"

	"github.com/google/nftables"
)

// Load runs a script.
func Load(ctx context.Context, script string) error {
	nft := exec.CommandContext(ctx, "nft", "-f", "-")
	nft.Stdin = strings.NewReader(script)
	if output, err := nft.CombinedOutput(); err != nil {
		return fmt.Errorf("loading nftables rules: %w: %.500s", err, output)
	}
	return nil
}

// Replace gives the IPv4 table of this name these chains, and no others.
func Replace(ctx context.Context, table, chains string) error {
	// A table that does not exist cannot be deleted.
	return Load(ctx, fmt.Sprintf("add table ip %[1]s; delete table ip %[1]s; table ip %[1]s {\n%[2]s\n}\n", table, chains))
}

// Redirect replaces a table with one that sends what pods and the node send to one address and port
// to another. protocols is such as "tcp", or "tcp, udp". The first translation wins, and these come before kube-proxy's.
func Redirect(ctx context.Context, table, protocols string, from, to netip.AddrPort) error {
	rule := fmt.Sprintf("ip daddr %s meta l4proto { %s } th dport %d dnat to %s", from.Addr(), protocols, from.Port(), to)
	return Replace(ctx, table, fmt.Sprintf(`
		chain pods { type nat hook prerouting priority -101; %[1]s; }
		chain host { type nat hook output priority -101; %[1]s; }`, rule))
}

// Exists reports whether there is an IPv4 table of this name.
func Exists(table string) (bool, error) {
	tables, err := new(nftables.Conn).ListTablesOfFamily(nftables.TableFamilyIPv4)
	if err != nil {
		return false, fmt.Errorf("listing nftables tables: %w", err)
	}
	return slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == table }), nil
}

// Delete deletes the tables of these names, in every family that has one.
func Delete(names ...string) error {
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
