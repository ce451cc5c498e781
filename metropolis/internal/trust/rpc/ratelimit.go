package rpc

import (
	"net"
	"sync"

	"golang.org/x/time/rate"
)

const (
	// Calls a second from one address. A node that waits for approval makes two.
	sourceRate, sourceBurst = 20, 50
	// Calls a second from all addresses together.
	totalRate, totalBurst = 500, 1000
	maxSources            = 16384
)

// rateLimit bounds calls by source address, so that one noisy stranger cannot use up the total.
type rateLimit struct {
	total *rate.Limiter

	mu      sync.Mutex // guards sources
	sources map[string]*rate.Limiter
}

func newRateLimit() *rateLimit {
	return &rateLimit{total: rate.NewLimiter(totalRate, totalBurst), sources: map[string]*rate.Limiter{}}
}

func (l *rateLimit) allow(from net.Addr) bool {
	host, _, _ := net.SplitHostPort(from.String())
	l.mu.Lock()
	defer l.mu.Unlock()
	source, ok := l.sources[host]
	if !ok {
		if len(l.sources) == maxSources {
			clear(l.sources) // Forgetting grants each source one more burst, within the total.
		}
		source = rate.NewLimiter(sourceRate, sourceBurst)
		l.sources[host] = source
	}
	return source.Allow() && l.total.Allow()
}
