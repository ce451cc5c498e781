package tinylb

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"
)

// rank orders members by how likely they are to serve a client.
type rank int

const (
	healthy rank = iota
	doubtful
	failing
)

func (p *pool) rank(m *member) rank {
	switch {
	case m.health.failing():
		return failing
	case p.stale(m):
		return doubtful
	default:
		return healthy
	}
}

// pick returns the best member that has not been tried, or nil. Members of
// equal rank take turns. While the client waits for a member that may yet
// answer, a failing one is not picked: a frozen server is quick to accept.
func (p *pool) pick(tried, pending []*member) *member {
	p.mu.Lock()
	defer p.mu.Unlock()
	worst := failing
	if slices.ContainsFunc(pending, func(m *member) bool { return !m.health.failing() }) {
		worst = doubtful
	}
	for r := healthy; r <= worst; r++ {
		for offset := range p.members {
			i := (p.turn + offset) % len(p.members)
			if m := p.members[i]; p.rank(m) == r && !slices.Contains(tried, m) {
				p.turn = i + 1
				return m
			}
		}
	}
	return nil
}

// connect finds client a backend. Nearly always the first dial is answered at
// once, and then that needs no race.
func (p *pool) connect(ctx context.Context, client net.Conn) (*link, error) {
	deadline := time.Now().Add(p.ConnectTimeout)
	var r race
	if m := p.pickIfFresh(); m != nil {
		brief, cancel := context.WithTimeout(m.ctx, min(p.RaceDelay, p.ConnectTimeout))
		l, err := p.conclude(p.dial(brief, m), client)
		cancel()
		if err == nil {
			return l, nil
		}
		// One that was only slow gets another turn.
		if timeout, ok := errors.AsType[net.Error](err); !ok || !timeout.Timeout() {
			r = race{tried: []*member{m}, failures: []error{err}}
		}
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	return p.race(ctx, client, r)
}

// pickIfFresh is pick, if no member needs a probe first.
func (p *pool) pickIfFresh() *member {
	p.mu.Lock()
	stale := slices.ContainsFunc(p.members, p.stale)
	p.mu.Unlock()
	if stale {
		return nil
	}
	return p.pick(nil, nil)
}

// race is the dials for one client.
type race struct {
	tried, pending []*member
	failures       []error
}

// attempt is the outcome of one dial.
type attempt struct {
	member *member
	server net.Conn
	err    error
}

// race starts another dial whenever one fails or RaceDelay passes, each time
// from the list as it then is, and the first to succeed wins.
func (p *pool) race(ctx context.Context, client net.Conn, r race) (*link, error) {
	if _, err := p.news.Await(ctx, nil); err != nil {
		return nil, errors.New("the backends are not known yet")
	}
	p.refresh(ctx)

	attempts := make(chan attempt)
	for {
		if m := p.pick(r.tried, r.pending); m != nil {
			r.tried, r.pending = append(r.tried, m), append(r.pending, m)
			p.tasks.Go(func() { p.compete(ctx, m, attempts) })
		} else if len(r.tried) == 0 {
			return nil, errors.New("there are no backends")
		} else if len(r.pending) == 0 {
			return nil, errors.Join(r.failures...)
		}
		select {
		case <-time.After(p.RaceDelay):
		case <-ctx.Done():
			return nil, errors.Join(append(r.failures, fmt.Errorf("no answer within %v", p.ConnectTimeout))...)
		case a := <-attempts:
			l, err := p.conclude(a, client)
			if err == nil {
				return l, nil
			}
			r.failures = append(r.failures, err)
			r.pending = slices.DeleteFunc(r.pending, func(m *member) bool { return m == a.member })
		}
	}
}

// conclude makes a link of an attempt that has succeeded.
func (p *pool) conclude(a attempt, client net.Conn) (*link, error) {
	if a.err == nil {
		l := &link{member: a.member, client: client, server: a.server}
		if a.err = p.attach(l); a.err == nil {
			return l, nil
		}
		_ = a.server.Close()
	}
	return nil, fmt.Errorf("%s: %w", a.member.Name, a.err)
}

// compete reports one attempt on m, unless ctx ends first.
func (p *pool) compete(ctx context.Context, m *member, attempts chan<- attempt) {
	dialCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()

	a := p.dial(dialCtx, m)
	select {
	case attempts <- a:
	case <-ctx.Done():
		if a.err == nil {
			_ = a.server.Close()
		}
	}
}

func (p *pool) dial(ctx context.Context, m *member) attempt {
	dialer := net.Dialer{KeepAlive: -1} // See keepAliveAfter.
	server, err := dialer.DialContext(ctx, "tcp", m.Address)
	if err != nil {
		p.suspect(m)
	}
	return attempt{m, server, err}
}

// suspect has m probed now, so that later clients are spared a failed dial.
func (p *pool) suspect(m *member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m.health.passing() {
		m.want()
	}
}
