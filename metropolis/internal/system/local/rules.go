package local

import (
	"bytes"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
)

// installRules replaces the cluster's rules in one transaction.
func (c *Cluster) installRules() error {
	conn := &nftables.Conn{}
	hostChain, err := c.queueRemoval(conn)
	if err != nil {
		return err
	}
	var (
		from    = matchLink(expr.MetaKeyIIFNAME, expr.CmpOpEq, c.bridgeName())
		to      = matchLink(expr.MetaKeyOIFNAME, expr.CmpOpEq, c.bridgeName())
		leaving = slices.Concat(from, matchLink(expr.MetaKeyOIFNAME, expr.CmpOpNeq, c.bridgeName()))
		coming  = slices.Concat(to, matchLink(expr.MetaKeyIIFNAME, expr.CmpOpNeq, c.bridgeName()))
		drop    = []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
		accept  = []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}
	)
	table := conn.AddTable(c.table())
	rule := func(chain *nftables.Chain, parts ...[]expr.Any) *nftables.Rule {
		return &nftables.Rule{Table: chain.Table, Chain: chain, Exprs: slices.Concat(parts...), UserData: c.ruleTag()}
	}
	forward := conn.AddChain(&nftables.Chain{
		Table: table, Name: "forward", Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter,
	})
	if c.Offline {
		conn.AddRule(rule(forward, leaving, drop))
		conn.AddRule(rule(forward, coming, drop))
	} else {
		conn.AddRule(rule(forward, coming, matchUnsolicited(), drop))
		nat := conn.AddChain(&nftables.Chain{
			Table: table, Name: "nat", Type: nftables.ChainTypeNAT,
			Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
		})
		conn.AddRule(rule(nat, leaving, c.matchRemote(), []expr.Any{&expr.Masq{}}))
	}
	// Docker and ufw drop forwarded packets by default, even bridged ones, and
	// no other table can overrule that. The chain above still has its say.
	if hostChain != nil {
		conn.InsertRule(rule(hostChain, from, accept))
		conn.InsertRule(rule(hostChain, to, accept))
	}
	return conn.Flush()
}

func (c *Cluster) removeRules() error {
	conn := &nftables.Conn{}
	if _, err := c.queueRemoval(conn); err != nil {
		return err
	}
	return conn.Flush()
}

// queueRemoval queues the removal of all the cluster's rules. It returns
// iptables' FORWARD chain if the host has one that drops by default.
func (c *Cluster) queueRemoval(conn *nftables.Conn) (*nftables.Chain, error) {
	conn.DelTable(conn.AddTable(c.table())) // adding it first makes its absence no error
	chains, err := conn.ListChainsOfTableFamily(nftables.TableFamilyIPv4)
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(chains, func(ch *nftables.Chain) bool { return ch.Table.Name == "filter" && ch.Name == "FORWARD" })
	if i < 0 {
		return nil, nil
	}
	chain := chains[i]
	rules, err := conn.GetRules(chain.Table, chain)
	if err != nil {
		return nil, err
	}
	for _, rule := range rules {
		if !bytes.Equal(rule.UserData, c.ruleTag()) {
			continue
		}
		if err := conn.DelRule(rule); err != nil {
			return nil, err
		}
	}
	if chain.Policy == nil || *chain.Policy != nftables.ChainPolicyDrop {
		return nil, nil
	}
	return chain, nil
}

func (c *Cluster) table() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyIPv4, Name: c.bridgeName()}
}

func (c *Cluster) ruleTag() []byte {
	return userdata.AppendString(nil, userdata.TypeComment, c.bridgeName())
}

func matchLink(key expr.MetaKey, op expr.CmpOp, name string) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: op, Register: 1, Data: []byte(name + "\x00")}}
}

// matchRemote matches a destination outside the subnet. With br_netfilter, the
// links alone do not tell bridged packets from routed ones.
func (c *Cluster) matchRemote() []expr.Any {
	const destinationOffset = 16
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: destinationOffset, Len: subnetBits / 8},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: c.Subnet.Addr().AsSlice()[:subnetBits/8]},
	}
}

// matchUnsolicited matches a packet that belongs to no known connection.
func matchUnsolicited() []expr.Any {
	known, zero := binaryutil.NativeEndian.PutUint32(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), make([]byte, 4)
	return []expr.Any{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: known, Xor: zero},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: zero},
	}
}
