package tinylb

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

// pool is the state of one call to Serve.
type pool struct {
	Balancer
	log *zap.Logger
	// refusals is rate-limited, since clients decide how often it is written to.
	refusals *zap.Logger
	refused  atomic.Uint64
	note     func(string)
	tasks    sync.WaitGroup
	// news is set after every list and every probe.
	news event.Value[struct{}]

	// mu guards the fields below, and the mutable fields of every member.
	mu      sync.Mutex
	members []*member
	turn    int // the index at which the next search of members starts
}

// member is a backend for as long as it stays in the list.
type member struct {
	Backend
	// ctx ends when the backend leaves the list or Serve ends.
	ctx    context.Context
	remove context.CancelFunc
	// reschedule tells the monitor that its next probe may be due sooner.
	reschedule chan struct{}

	health health
	wanted bool // a probe should begin as soon as possible
	links  map[*link]struct{}
	// attached and evicted count links.
	attached, evicted uint64
}

func newPool(ctx context.Context, config Balancer) *pool {
	log := supervisor.Log(ctx)
	p := &pool{
		Balancer: config,
		log:      log,
		refusals: log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
			return zapcore.NewSamplerWithOptions(core, 10*time.Second, 1, 0)
		})),
		note: func(text string) { supervisor.Note(ctx, text) },
	}
	supervisor.WaitingFor(ctx, "backends")
	return p
}

// setBackends makes list the members. Those that stay are not disturbed.
func (p *pool) setBackends(ctx context.Context, list []Backend) {
	p.mu.Lock()
	defer p.mu.Unlock()

	var members []*member
	for _, backend := range list {
		same := func(m *member) bool { return m.Backend == backend }
		if err := checkAddress(backend.Address); err != nil {
			p.log.Warn("dropping a malformed backend", zap.String("backend", backend.Name), zap.Error(err))
		} else if slices.ContainsFunc(members, same) {
			continue
		} else if i := slices.IndexFunc(p.members, same); i >= 0 {
			members = append(members, p.members[i])
		} else {
			members = append(members, p.add(ctx, backend))
		}
	}
	for _, m := range p.members {
		if !slices.Contains(members, m) {
			p.log.Info("backend removed", zap.String("backend", m.Name), zap.Int("connections", len(m.links)))
			m.remove()
		}
	}
	p.members = members
	p.announce()
	p.news.Set(struct{}{})
}

func checkAddress(address string) error {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return err
	}
	if host == "" {
		return fmt.Errorf("address %q has no host", address)
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return fmt.Errorf("address %q has no port from 1 to 65535", address)
	}
	return nil
}

func (p *pool) add(ctx context.Context, backend Backend) *member {
	p.log.Info("backend added", zap.String("backend", backend.Name), zap.String("address", backend.Address))
	m := &member{Backend: backend, reschedule: make(chan struct{}, 1), links: map[*link]struct{}{}}
	m.ctx, m.remove = context.WithCancel(ctx)
	p.tasks.Go(func() {
		<-m.ctx.Done()
		p.mu.Lock()
		defer p.mu.Unlock()
		m.resetLinks()
	})
	if p.NewProbe != nil {
		p.tasks.Go(func() { p.monitor(m) })
	}
	return m
}

// announce follows a change in the members or their health. The caller holds mu.
func (p *pool) announce() {
	var states []string
	for _, m := range p.members {
		states = append(states, m.Name+" "+m.health.String())
		m.wake()
	}
	if len(states) == 0 {
		states = []string{"no backends"}
	}
	p.note(strings.Join(states, ", "))
}

var errRemoved = errors.New("removed from the list")

// attach counts l among its backend's connections.
func (p *pool) attach(l *link) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	m := l.member
	if m.ctx.Err() != nil {
		return errRemoved
	}
	m.links[l] = struct{}{}
	m.attached++
	if len(m.links) == 1 {
		m.wake()
	}
	return nil
}

func (p *pool) detach(l *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(l.member.links, l)
}

func (m *member) resetLinks() {
	for l := range m.links {
		l.reset()
	}
	clear(m.links)
}
