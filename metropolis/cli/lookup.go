package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

const idPrefix = "metropolis-"

var errUnknownNode = errors.New("no such node")

// lookup finds the node that text means: a name, an ID, an address, or a unique prefix of a name
// or an ID.
func lookup(m client.Directory, text string) (client.Location, error) {
	exact := func(n client.Location) bool { return text == n.Name || text == n.ID }
	matching := func(match func(client.Location) bool) []client.Location {
		return slices.DeleteFunc(slices.Clone(m.Nodes), func(n client.Location) bool { return text == "" || !match(n) })
	}
	found := matching(func(n client.Location) bool { return exact(n) || text == n.Address })
	if len(found) == 0 {
		// A command that is run again must not move on to another node.
		if i := slices.IndexFunc(m.Deleted, exact); i >= 0 {
			return m.Deleted[i], client.ErrDeleted
		}
		found = matching(func(n client.Location) bool {
			return abbreviates(text, n.Name) || strings.HasPrefix(n.ID, text) || strings.HasPrefix(n.ID, idPrefix+text)
		})
	}
	switch len(found) {
	case 0:
		return client.Location{}, fmt.Errorf("%w; see `metroctl node list`", errUnknownNode)
	case 1:
		return found[0], nil
	}
	var candidates []string
	for _, n := range found[:min(len(found), 5)] {
		candidates = append(candidates, fmt.Sprintf("%s (%s)", n.Name, n.ID))
	}
	return client.Location{}, fmt.Errorf("it matches %d nodes, such as %s; give a whole name or ID", len(found), strings.Join(candidates, ", "))
}

// abbreviates never splits a number: node-1 is not short for node-12.
func abbreviates(prefix, name string) bool {
	rest, ok := strings.CutPrefix(name, prefix)
	isDigit := func(b byte) bool { return '0' <= b && b <= '9' }
	return ok && (rest == "" || !isDigit(prefix[len(prefix)-1]) || !isDigit(rest[0]))
}

func nodeByID(nodes []*pb.Node, id string) *pb.Node {
	if i := slices.IndexFunc(nodes, func(n *pb.Node) bool { return n.GetId() == id }); i >= 0 {
		return nodes[i]
	}
	return nil
}

func selector(node *pb.Node) *pb.NodeSelector {
	return &pb.NodeSelector{By: &pb.NodeSelector_Id{Id: node.GetId()}}
}

func isAddress(text string) bool {
	_, err := netip.ParseAddrPort(text)
	return err == nil || isIP(text)
}

func isIP(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}
