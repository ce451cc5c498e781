package tinylb

// Meter reads a running balancer's figures. Serve offers one to its supervisor tree.
type Meter func() Stats

// Stats describes a balancer at one moment.
type Stats struct {
	Backends []BackendStats
	// Refused counts the clients that were closed for want of a backend, or over MaxClients.
	Refused uint64
}

// BackendStats describes a backend. Its counts begin when it enters the list.
type BackendStats struct {
	Backend
	// Failing is set if its latest probe failed.
	Failing bool
	// Open is how many connections it carries now, and Connections how many it has been given.
	Open        int
	Connections uint64
	// Resets counts the connections that were taken from it because it was failing.
	Resets uint64
}

func (p *pool) stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := Stats{Refused: p.refused.Load()}
	for _, m := range p.members {
		s.Backends = append(s.Backends, BackendStats{
			Backend: m.Backend, Failing: m.health.failing(), Open: len(m.links), Connections: m.attached, Resets: m.evicted,
		})
	}
	return s
}
