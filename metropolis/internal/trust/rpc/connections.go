package rpc

import (
	"net"
	"sync"
)

// maxConnectionsPerSource is far above the few of a node, or of a team behind one address.
const maxConnectionsPerSource = 256

// LimitConnections returns a listener that closes at once what an address opens beyond its share.
// A connection costs memory before anyone is identified. There is no total, which a stranger could use up.
func LimitConnections(inner net.Listener) net.Listener {
	return &limitedListener{Listener: inner, open: map[string]int{}}
}

type limitedListener struct {
	net.Listener

	mu   sync.Mutex // guards open
	open map[string]int
}

func (l *limitedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		source, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
		counted := &countedConn{Conn: conn, release: sync.OnceFunc(func() { l.count(source, -1) })}
		if l.count(source, +1) <= maxConnectionsPerSource {
			return counted, nil
		}
		counted.Close()
	}
}

func (l *limitedListener) count(source string, change int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	open := l.open[source] + change
	if l.open[source] = open; open == 0 {
		delete(l.open, source)
	}
	return open
}

type countedConn struct {
	net.Conn
	release func()
}

func (c *countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}
