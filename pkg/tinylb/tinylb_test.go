package tinylb

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func TestRoundRobin(t *testing.T) {
	r := start(t, Balancer{RaceDelay: hung}, newServer(t, "a"), newServer(t, "b"), newServer(t, "c"))
	var order string
	for range 7 {
		order += r.who(r.dial())
	}
	if order != "abcabca" {
		t.Errorf("connections went to %q", order)
	}
}

func TestHalfCloseByClient(t *testing.T) {
	r := start(t, Balancer{}, newServerFunc(t, func(conn net.Conn) {
		request, _ := io.ReadAll(conn)
		_, _ = conn.Write(request)
	}))
	sent := make([]byte, 8<<20)
	must(rand.NewChaCha8([32]byte{}).Read(sent))
	conn := r.dial()
	must(conn.Write(sent))
	must(0, conn.CloseWrite())
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("got %d bytes back and %v, want the %d that were sent", len(got), err, len(sent))
	}
}

func TestHalfCloseByServer(t *testing.T) {
	heard := make(chan string, 1)
	r := start(t, Balancer{}, newServerFunc(t, func(conn net.Conn) {
		_ = conn.(*net.TCPConn).CloseWrite()
		request, _ := io.ReadAll(conn)
		heard <- string(request)
	}))
	conn := r.dial()
	wantEnd(t, conn, io.EOF)
	must(io.WriteString(conn, "still here"))
	must(0, conn.Close())
	if got := <-heard; got != "still here" {
		t.Errorf("the server heard %q", got)
	}
}

func TestClientsResetReachesServer(t *testing.T) {
	connected, ended := make(chan struct{}), make(chan error, 1)
	r := start(t, Balancer{}, newServerFunc(t, func(conn net.Conn) {
		close(connected)
		_, err := io.Copy(io.Discard, conn)
		ended <- err
	}))
	conn := r.dial()
	<-connected
	must(0, conn.SetLinger(0))
	must(0, conn.Close())
	select {
	case err := <-ended:
		if !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the server's connection ended with %v, want a reset", err)
		}
	case <-time.After(hung):
		t.Error("the server's connection is still open")
	}
}

func TestEarlyClientWaitsForList(t *testing.T) {
	l := &spyListener{Listener: listen(t), accepted: make(chan struct{}, 1)}
	r := startOn(t, probed(), []net.Listener{l})
	conn := r.dial()
	<-l.accepted
	r.set(newServer(t, "a"))
	if got := r.who(conn); got != "a" {
		t.Errorf("reached %q", got)
	}
}

func TestMalformedBackendsAreDropped(t *testing.T) {
	good := newServer(t, "good")
	r := start(t, Balancer{})
	list := []Backend{good.Backend, good.Backend}
	bad := []string{"", "127.0.0.1", ":80", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:http", "[::1:80"}
	for _, address := range bad {
		list = append(list, Backend{"bad", address})
	}
	r.list.Set(list)
	r.wantOnly("good")
	if note := r.tree.Snapshot()[0].Note; note != "good unchecked" {
		t.Errorf("the note is %q", note)
	}
	if n := r.countLogs("malformed"); n != len(bad) {
		t.Errorf("%d backends were logged as malformed, want %d", n, len(bad))
	}
}

func TestEachListenerHasItsOwnLimit(t *testing.T) {
	other := listen(t)
	r := startOn(t, Balancer{MaxClients: 2}, []net.Listener{listen(t), other}, newServer(t, "a"))
	r.open(2)
	for range 3 {
		wantEnd(t, r.dial(), io.EOF)
	}
	if n := r.countLogs("too many clients"); n == 0 {
		t.Error("the refusals were not logged")
	}
	r.address = other.Addr().String()
	r.open(2)
}

// spyListener fails with err once, if it is set, and reports each accept.
type spyListener struct {
	net.Listener
	err      error
	accepted chan struct{}
}

func (l *spyListener) Accept() (net.Conn, error) {
	if err := l.err; err != nil {
		l.err = nil
		return nil, err
	}
	conn, err := l.Listener.Accept()
	if err == nil {
		l.accepted <- struct{}{}
	}
	return conn, err
}

func TestDescriptorShortageIsSurvived(t *testing.T) {
	l := &spyListener{Listener: listen(t), err: syscall.EMFILE, accepted: make(chan struct{}, 1)}
	startOn(t, Balancer{}, []net.Listener{l}, newServer(t, "a")).open(1)
}

func TestFailedListenerEndsServe(t *testing.T) {
	broken, other := listen(t), listen(t)
	must(0, broken.Close())
	err := (&Balancer{Backends: &new(rig).list}).Serve(t.Context(), broken, other)
	if !errors.Is(err, net.ErrClosed) || !strings.Contains(err.Error(), broken.Addr().String()) {
		t.Errorf("Serve returned %v, want the listener's address and error", err)
	}
	if err := other.Close(); !errors.Is(err, net.ErrClosed) {
		t.Error("the other listener was left open")
	}
}

func TestStopClosesEverything(t *testing.T) {
	var probes atomic.Int32
	b := Balancer{NewProbe: func(Backend) Probe {
		probes.Add(1)
		return Probe{Check: func(context.Context) error { return nil }, Close: func() { probes.Add(-1) }}
	}}
	l := listen(t)
	r := startOn(t, b, []net.Listener{l}, newServer(t, "a"), newServer(t, "b"))
	conn := r.openTo("a")
	r.stop()
	wantEnd(t, conn, syscall.ECONNRESET)
	if n := probes.Load(); n != 0 {
		t.Errorf("%d probes were not closed", n)
	}
	if err := l.Close(); !errors.Is(err, net.ErrClosed) {
		t.Error("the listener was left open")
	}
}

func TestChurnWithASilentBackend(t *testing.T) {
	a, b, silent, last := newServer(t, "a"), newServer(t, "b"), newServer(t, "silent"), newServer(t, "last")
	silent.dropPackets()
	r := start(t, probed(), a)

	// The clients and the changes pace each other, so that they overlap throughout.
	finished, done := make(chan struct{}), make(chan struct{})
	var clients sync.WaitGroup
	for range 100 {
		clients.Go(func() {
			for {
				// Being reset is fair, since the backend may be removed under the client, even before Dial has returned.
				if err := visit(r.address); err != nil && !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
					t.Errorf("a client was not served: %v", err)
				}
				select {
				case finished <- struct{}{}:
				case <-done:
					return
				}
			}
		})
	}
	random := rand.New(rand.NewPCG(1, 2))
	lists := [][]*server{{a}, {silent, a}, {b, silent}, {a, silent, b}, {b}}
	for range 200 {
		r.set(lists[random.IntN(len(lists))]...)
		for range 3 {
			<-finished
		}
	}
	r.set(last)
	close(done)
	clients.Wait()
	r.awaitNote("last healthy")
	r.wantOnly("last")
}
