package health

import (
	"cmp"
	"slices"

	pb "metropolis.local/proto/metropolis/v1"
)

// fanOut is how many nodes each node probes.
const fanOut = 3

// planProbes returns, for each node that answered and is in the pod network, the nodes that it
// should probe: the next few in a ring. An echo tests both directions, so up to seven nodes that is
// every pair. IDs are hashes, so in their order the ring crosses between racks and sites at random.
func (s *Survey) planProbes() map[*Node][]*Node {
	ring := where(s.Nodes, func(n *Node) bool { return n.vitals().GetPodNetwork() })
	slices.SortFunc(ring, func(a, b *Node) int { return cmp.Compare(a.ID, b.ID) })
	plan := map[*Node][]*Node{}
	for i, n := range ring {
		for step := 1; step <= min(fanOut, len(ring)-1); step++ {
			plan[n] = append(plan[n], ring[(i+step)%len(ring)])
		}
	}
	return plan
}

// podCIDR returns the range that the node says it has.
func (n *Node) podCIDR() string { return n.Reply.GetStatus().GetNode().GetPodCidr() }

// links holds, for both ends of each pair that was probed, the least that crossed between them.
type links map[*Node]map[*Node]pb.Reach

func (s *Survey) links() links {
	all := links{}
	for from, targets := range s.planProbes() {
		for _, to := range targets {
			reach, probed := from.Reaches[to.ID]
			if !probed || to.ProbeError != "" {
				continue
			}
			for _, end := range [][2]*Node{{from, to}, {to, from}} {
				if all[end[0]] == nil {
					all[end[0]] = map[*Node]pb.Reach{}
				}
				all[end[0]][end[1]] = min(reach, cmp.Or(all[end[0]][end[1]], reach))
			}
		}
	}
	return all
}

// atFault reports whether all of a node's links are bad, and there are several.
func (l links) atFault(n *Node) bool {
	for _, reach := range l[n] {
		if reach == pb.Reach_REACH_EVERYTHING {
			return false
		}
	}
	return len(l[n]) > 1
}

// judgePodNetwork blames a bad link on the end whose links are all bad, or else on the first by name.
func judgePodNetwork(s *Survey) []Finding {
	l := s.links()
	return s.each(func(n *Node) (findings []Finding) {
		if n.ProbeError != "" {
			return n.problem("pod network", "it could not probe the pod network: "+n.ProbeError, logs("podnet"))
		}
		others := map[pb.Reach][]*Node{}
		for other, reach := range l[n] {
			if l.atFault(n) || !l.atFault(other) && n.Name < other.Name {
				others[reach] = append(others[reach], other)
			}
		}
		for _, nodes := range others {
			slices.SortFunc(nodes, func(a, b *Node) int { return cmp.Compare(a.Name, b.Name) })
		}
		if lost := others[pb.Reach_REACH_NOTHING]; lost != nil {
			findings = n.problem("pod network", "no pod traffic passes between it and "+names(lost), "open UDP port 7838 between them; "+logs("podnet"))
		}
		if narrow := others[pb.Reach_REACH_SMALL_PACKETS]; narrow != nil {
			findings = append(findings, n.problem("pod network", "full-sized packets are lost between it and "+names(narrow),
				"lower the links' mtu to what the network carries, with `metroctl node config set NODE FILE`")...)
		}
		return findings
	})
}
