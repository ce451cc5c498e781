package tinylb

import (
	"io"
	"net"
	"syscall"
	"testing"
	"time"
)

// compare runs bench against s directly, as the baseline, and through a balancer.
func compare(b *testing.B, s *server, bench func(b *testing.B, address string)) {
	r := start(b, Balancer{}, s)
	b.Run("direct", func(b *testing.B) { bench(b, s.Address) })
	b.Run("balanced", func(b *testing.B) { bench(b, r.address) })
}

func BenchmarkThroughput(b *testing.B) {
	sink := newServerFunc(b, func(conn net.Conn) {
		_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{conn}, make([]byte, 1<<20))
	})
	compare(b, sink, func(b *testing.B, address string) {
		conn := dial(address)
		chunk := make([]byte, 1<<20)
		b.SetBytes(int64(len(chunk)))
		for b.Loop() {
			must(conn.Write(chunk))
		}
		must(0, conn.Close())
	})
}

func BenchmarkRoundTrip(b *testing.B) {
	compare(b, newServer(b, "a"), func(b *testing.B, address string) {
		conn := dial(address)
		for b.Loop() {
			must(exchange(conn, "who?"))
		}
		must(0, conn.Close())
	})
}

func BenchmarkConnect(b *testing.B) {
	compare(b, newServer(b, "a"), func(b *testing.B, address string) {
		for b.Loop() {
			conn := dial(address)
			must(exchange(conn, "who?"))
			must(0, conn.Close())
		}
	})
}

// BenchmarkLeaveFrozen times, with the default settings, how long a connection
// to a frozen backend stays open.
func BenchmarkLeaveFrozen(b *testing.B) {
	var total time.Duration
	for b.Loop() {
		victim := newServer(b, "victim")
		r := start(b, Balancer{NewProbe: probed().NewProbe}, victim, newServer(b, "other"))
		conn := r.openTo("victim")
		victim.frozen.Store(true)
		frozen := time.Now()
		wantEnd(b, conn, syscall.ECONNRESET)
		total += time.Since(frozen)
		r.stop()
	}
	b.ReportMetric(total.Seconds()/float64(b.N), "s/leave")
}
