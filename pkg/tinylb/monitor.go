package tinylb

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
)

// monitor probes m for as long as it is a member.
func (p *pool) monitor(m *member) {
	probe := p.NewProbe(m.Backend)
	if probe.Close != nil {
		defer probe.Close()
	}
	for p.awaitProbe(m) {
		began := time.Now()
		ctx, cancel := context.WithTimeout(m.ctx, p.ProbeTimeout)
		err := probe.Check(ctx)
		cancel()
		p.record(m, began, err)
	}
}

// awaitProbe blocks until m's next probe is due, and is false if none will be.
func (p *pool) awaitProbe(m *member) bool {
	for m.ctx.Err() == nil {
		wait := p.untilProbe(m)
		if wait <= 0 {
			return true
		}
		select {
		case <-time.After(wait):
		case <-m.reschedule:
		case <-m.ctx.Done():
		}
	}
	return false
}

func (p *pool) untilProbe(m *member) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	interval := p.IdleInterval
	switch {
	case m.wanted || m.health.streak == 0:
		m.wanted = false
		return 0
	case len(p.members) == 1:
		return p.untilLoneProbe(m.health)
	case !slices.ContainsFunc(p.members, func(o *member) bool { return o.health.passing() }):
		interval = p.ProbeInterval / 2
	case len(m.links) > 0:
		interval = p.ProbeInterval
	}
	return interval - time.Since(m.health.began)
}

// untilLoneProbe spares the only backend. It gets every client whatever a probe says, and if it is
// slow to answer, more probes would only slow it further.
func (p *pool) untilLoneProbe(h health) time.Duration {
	if h.passing() {
		return p.IdleInterval - time.Since(h.began)
	}
	return max(p.ProbeInterval/2, 5*h.ended.Sub(h.began)) - time.Since(h.began)
}

// record acts on the result of a probe that has just ended.
func (p *pool) record(m *member, began time.Time, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m.ctx.Err() != nil {
		return
	}
	before := m.health
	m.health = before.after(began, time.Now(), err)
	if m.health.streak == 1 {
		if err != nil {
			p.log.Warn("backend is failing", zap.String("backend", m.Name), zap.Error(err))
		} else {
			p.log.Info("backend is healthy", zap.String("backend", m.Name))
		}
	}
	if m.health.String() != before.String() {
		p.announce()
	}
	if err != nil && len(m.links) > 0 {
		// Only a fresh probe of the others can tell whether m fails alone.
		for _, witness := range p.members {
			if witness.health.passing() {
				witness.want()
			}
		}
	}
	p.evict()
	p.news.Set(struct{}{})
}

// evict resets the connections of every member that another has outlasted.
func (p *pool) evict() {
	for _, m := range p.members {
		outlasts := func(witness *member) bool { return m.health.outlastedBy(witness.health, p.Patience) }
		if len(m.links) > 0 && slices.ContainsFunc(p.members, outlasts) {
			p.log.Warn("resetting a failing backend's connections",
				zap.String("backend", m.Name), zap.Int("connections", len(m.links)))
			m.evicted += uint64(len(m.links))
			m.resetLinks()
		}
	}
}

// stale reports whether m's latest probe is too old to send a client by.
func (p *pool) stale(m *member) bool {
	return p.NewProbe != nil && len(p.members) > 1 && time.Since(m.health.ended) > 2*p.ProbeInterval
}

// refresh has the stale members probed, and gives them RaceDelay to answer.
// This is what lets idle backends be probed rarely, and still be given no
// client after they have frozen.
func (p *pool) refresh(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, p.RaceDelay)
	defer cancel()
	// Running out of time is an answer too: a member that is still stale ranks lower.
	_, _ = p.news.Await(ctx, func(struct{}) bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		fresh := true
		for _, m := range p.members {
			if p.stale(m) {
				m.want()
				fresh = fresh && m.health.failing()
			}
		}
		return fresh
	})
}

// want asks for a probe of m now. The caller holds the pool's mu.
func (m *member) want() {
	m.wanted = true
	m.wake()
}

func (m *member) wake() {
	select {
	case m.reschedule <- struct{}{}:
	default:
	}
}
