package announce

import "net/netip"

// A survey is what the workers around this one have said about one address.
type survey struct {
	// claimed is set if one of them claims it, and outranked if that claim beats this worker's.
	claimed, outranked bool
	// unheard is set while one of them has neither answered nor been found silent.
	unheard bool
	// successor is set if one of them could take it, hasAPI if such a one has the API, and fitter if
	// such a one is on its link while this worker is not.
	successor, hasAPI, fitter bool
	// preferred counts those that should claim it before this worker does.
	preferred int
}

// survey looks at the nearest candidates on either side of this worker, and has them probed. It passes
// over those that are silent or less fit. A holder also looks at the first few, who would otherwise
// not know of it.
func (e *election) survey(address netip.Addr, o order, own fitness, t *tenure) (s survey) {
	bar := max(own, offLink)
	walk := func(from, to, direction int) (position int) {
		found := 0
		for position = from; position != to && found < candidates; position += direction {
			switch n := e.want(o.at(position), 0); {
			case n.silent():
			case n.claims == nil:
				s.unheard = true
				found++
			default:
				if theirs := fitnessFor(address, n.networks, n.claims.GetLeaving()); theirs >= bar {
					s.count(n, theirs > own, e.lostAPI, position < o.self)
					found++
				}
			}
		}
		return position
	}
	reached := walk(o.self-1, -1, -1)
	walk(o.self+1, len(o.ring), +1)
	if t != nil {
		walk(0, reached+1, +1)
	}
	// Whoever is being probed may hold it, wherever they are in the order.
	for id, n := range e.neighbours {
		if since, claims := n.held[address]; claims && !n.silent() && fitnessFor(address, n.networks, false) >= bar {
			s.claimed = true
			s.outranked = s.outranked || t != nil && (since < t.since || since == t.since && id < e.self.id)
		}
	}
	return s
}

func (s *survey) count(n *neighbour, fitter, lostAPI, earlier bool) {
	theyLostAPI := n.claims.GetLostApi()
	s.successor, s.hasAPI, s.fitter = true, s.hasAPI || !theyLostAPI, s.fitter || fitter
	if lostAPI == theyLostAPI && earlier || lostAPI && !theyLostAPI {
		s.preferred++
	}
}
