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
	var failed []attempt
	if m := p.pickIfFresh(); m != nil {
		brief, cancel := context.WithTimeout(m.ctx, min(p.RaceDelay, p.ConnectTimeout))
		l, err := p.conclude(p.dial(brief, m), client)
		cancel()
		if err == nil {
			return l, nil
		}
		// One that was only slow gets another turn.
		if timeout, ok := errors.AsType[net.Error](err); !ok || !timeout.Timeout() {
			failed = append(failed, attempt{member: m, err: err})
		}
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	return p.race(ctx, client, failed)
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

// attempt is the outcome of one dial.
type attempt struct {
	member *member
	server net.Conn
	err    error
}

// race starts another dial whenever one fails or RaceDelay passes, each time
// from the list as it then is, and the first to succeed wins.
func (p *pool) race(ctx context.Context, client net.Conn, failed []attempt) (*link, error) {
	if _, err := p.news.Await(ctx, nil); err != nil {
		return nil, errors.New("the backends are not known yet")
	}
	p.refresh(ctx)

	var tried, pending []*member
	var failures []error
	for _, a := range failed {
		tried, failures = append(tried, a.member), append(failures, a.err)
	}
	attempts := make(chan attempt)
	for {
		if m := p.pick(tried, pending); m != nil {
			tried, pending = append(tried, m), append(pending, m)
			p.tasks.Go(func() { p.compete(ctx, m, attempts) })
		} else if len(tried) == 0 {
			return nil, errors.New("there are no backends")
		} else if len(pending) == 0 {
			return nil, errors.Join(failures...)
		}
		select {
		case <-time.After(p.RaceDelay):
		case <-ctx.Done():
			return nil, errors.Join(append(failures, fmt.Errorf("no answer within %v", p.ConnectTimeout))...)
		case a := <-attempts:
			l, err := p.conclude(a, client)
			if err == nil {
				return l, nil
			}
			failures = append(failures, err)
			pending = slices.DeleteFunc(pending, func(m *member) bool { return m == a.member })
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
