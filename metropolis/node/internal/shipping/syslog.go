package shipping

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"go.uber.org/zap/zapcore"

	"metropolis.local/metropolis/node/internal/journal"
	"metropolis.local/pkg/logtree"
)

// maxFrame is under rsyslog's default limit. It would read the rest of a longer message as a new one,
// which someone's text could then forge.
const maxFrame = 8000

// A proxy whose collector is away takes a connection and closes it. One that has lasted this long is past that.
const provenAge = 500 * time.Millisecond

// syslog speaks RFC 5425. That has no acknowledgement, but a receiver that is told of a connection's
// end closes its own side once it has read all before.
type syslog struct {
	address, host string
	config        *tls.Config

	conn    *tls.Conn
	dialled time.Time
	// ended gets the outcome of reading from conn, on which nothing is ever sent.
	ended chan error
}

func (s *syslog) send(ctx context.Context, batch []logtree.Entry) (uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if s.conn == nil {
		conn, err := (&tls.Dialer{Config: s.config}).DialContext(ctx, "tcp", s.address)
		if err != nil {
			return 0, err
		}
		ended := make(chan error, 1)
		go func() {
			_, err := io.Copy(io.Discard, conn)
			ended <- err
		}()
		s.conn, s.dialled, s.ended = conn.(*tls.Conn), time.Now(), ended
	}
	var frames []byte
	for _, e := range batch {
		message := s.format(e)
		frames = fmt.Appendf(frames, "%d %s", len(message), message)
	}
	defer interrupt(ctx, s.conn)()
	_, err := s.conn.Write(frames)
	return 0, err
}

func (s *syslog) unconfirmed() bool { return s.conn != nil }

func (s *syslog) confirm(ctx context.Context) error {
	if s.conn == nil {
		return nil
	}
	defer s.close()
	time.Sleep(provenAge - time.Since(s.dialled))
	if len(s.ended) > 0 {
		return errors.New("the collector has closed the connection")
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	defer interrupt(ctx, s.conn)()
	if err := s.conn.CloseWrite(); err != nil {
		return err
	}
	return <-s.ended
}

func (s *syslog) close() {
	if s.conn != nil {
		_ = s.conn.NetConn().Close()
		s.conn = nil
	}
}

// interrupt closes conn when ctx ends, unless the function that it returns is called first.
func interrupt(ctx context.Context, conn *tls.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.NetConn().Close() })
}

// format gives a message of RFC 5424.
func (s *syslog) format(e logtree.Entry) string {
	const daemon, audit = 3, 13
	facility, severity := daemon, 7
	if e.Path == journal.AuditPath {
		facility = audit
	}
	switch {
	case e.Level >= zapcore.ErrorLevel:
		severity = 3
	case e.Level == zapcore.WarnLevel:
		severity = 4
	case e.Level == zapcore.InfoLevel:
		severity = 6
	}
	message := fmt.Sprintf("<%d>1 %s %s metropolis - - - %s: %s",
		facility*8+severity, e.Time.UTC().Truncate(time.Microsecond).Format(time.RFC3339Nano), s.host, logtree.Line(e.Path), e.Message)
	return strings.ToValidUTF8(message[:min(len(message), maxFrame)], "")
}
