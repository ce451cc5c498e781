package tinylb

import (
	"net"
	"sync"
	"time"
)

// drainTimeout is how long one direction of a link goes on after the other has
// broken, so that a server's last words reach a client that is still sending.
const drainTimeout = time.Second

// link is a client's connection and the one made to a backend for it.
type link struct {
	member         *member
	client, server net.Conn
}

// relay copies both ways until both have ended, and closes the connections.
func (l *link) relay() {
	var upstream sync.WaitGroup
	upstream.Go(func() { forward(l.server, l.client) })
	forward(l.client, l.server)
	upstream.Wait()
	_ = l.client.Close()
	_ = l.server.Close()
}

// forward copies src to dst, and then passes on the end of the stream. The
// connections must reach copyStream unwrapped, or it cannot use splice(2).
func forward(dst, src net.Conn) {
	err := copyStream(dst, src)
	half, ok := dst.(interface{ CloseWrite() error })
	if ok {
		_ = half.CloseWrite()
	}
	if err != nil || !ok {
		deadline := time.Now().Add(drainTimeout)
		_ = dst.SetReadDeadline(deadline)
		_ = src.SetWriteDeadline(deadline)
	}
}

// reset aborts the link. The client sees an error, which it cannot mistake for
// the end of a complete stream, and nothing stays queued for a silent peer.
func (l *link) reset() {
	// Closing one connection ends the copy into the other, which would send
	// that one a FIN. The client goes first so that it never gets one.
	for _, conn := range []net.Conn{l.client, l.server} {
		if tcp, ok := conn.(*net.TCPConn); ok {
			_ = tcp.SetLinger(0)
		}
		_ = conn.Close()
	}
}
