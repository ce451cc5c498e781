package netpolicy

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/network/netdump"
)

// Table is the name of the nftables table. Deleting it lifts all policy.
const Table = "metropolis-policy"

// removal is the script for a cluster with no policy.
const removal = "add table ip " + Table + "\ndelete table ip " + Table + "\n"

// admittedLinks returns the links that the table in the kernel lets through.
func admittedLinks() (names map[string]bool, tableExists bool, err error) {
	var conn nftables.Conn
	tables, err := conn.ListTablesOfFamily(nftables.TableFamilyIPv4)
	if err != nil {
		return nil, false, fmt.Errorf("listing nftables tables: %w", err)
	}
	i := slices.IndexFunc(tables, func(t *nftables.Table) bool { return t.Name == Table })
	if i < 0 {
		return nil, false, nil
	}
	elements, err := conn.GetSetElements(&nftables.Set{Table: tables[i], Name: admittedSet})
	if err != nil {
		return nil, true, fmt.Errorf("reading the nftables table %s: %w", Table, err)
	}
	names = map[string]bool{}
	for _, element := range elements {
		names[string(bytes.TrimRight(element.Key, "\x00"))] = true
	}
	return names, true, nil
}

// forgetConnections ends what the last holders of the links' addresses had open.
func forgetConnections(links []link, gateway netip.Addr) error {
	if len(links) == 0 {
		return nil
	}
	if _, err := netdump.Whole(func() (uint, error) {
		return netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, forwardedFlows{links, gateway})
	}); err != nil {
		return fmt.Errorf("forgetting old connections: %w", err)
	}
	return nil
}

// forwardedFlows matches the links' connections, but for those with the gateway,
// which a pod can open before it is admitted.
type forwardedFlows struct {
	links   []link
	gateway netip.Addr
}

func (f forwardedFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	// Whatever was translated, each direction's source is a true end.
	ends := func(a netip.Addr) bool {
		return flow.Forward.SrcIP.Equal(a.AsSlice()) || flow.Reverse.SrcIP.Equal(a.AsSlice())
	}
	return !ends(f.gateway) && slices.ContainsFunc(f.links, func(l link) bool { return ends(l.address) })
}
