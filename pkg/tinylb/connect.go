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

// attempt is the outcome of one dial.
type attempt struct {
	member *member
	server net.Conn
	err    error
}

// connect finds client a backend. It starts another dial whenever one fails or
// RaceDelay passes, each time from the list as it then is, and the first to
// succeed wins.
func (p *pool) connect(ctx context.Context, client net.Conn) (*link, error) {
	ctx, cancel := context.WithTimeout(ctx, p.ConnectTimeout)
	defer cancel()
	if _, err := p.news.Await(ctx, nil); err != nil {
		return nil, errors.New("the backends are not known yet")
	}
	p.refresh(ctx)

	var tried, pending []*member
	var failures []error
	attempts := make(chan attempt)
	for {
		if m := p.pick(tried, pending); m != nil {
			tried, pending = append(tried, m), append(pending, m)
			p.tasks.Go(func() { p.dial(ctx, m, attempts) })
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
			if a.err == nil {
				l := &link{member: a.member, client: client, server: a.server}
				if a.err = p.attach(l); a.err == nil {
					return l, nil
				}
				_ = a.server.Close()
			}
			failures = append(failures, fmt.Errorf("%s: %w", a.member.Name, a.err))
			pending = slices.DeleteFunc(pending, func(m *member) bool { return m == a.member })
		}
	}
}

// dial reports one attempt on m, unless ctx ends first.
func (p *pool) dial(ctx context.Context, m *member, attempts chan<- attempt) {
	dialCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()

	dialer := net.Dialer{KeepAlive: -1} // See keepAliveAfter.
	server, err := dialer.DialContext(dialCtx, "tcp", m.Address)
	if err != nil {
		p.suspect(m)
	}
	select {
	case attempts <- attempt{m, server, err}:
	case <-ctx.Done():
		if err == nil {
			_ = server.Close()
		}
	}
}

// suspect has m probed now, so that later clients are spared a failed dial.
func (p *pool) suspect(m *member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m.health.passing() {
		m.want()
	}
}
