package tinylb

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// hung bounds every wait, so that a broken test fails with a message.
const hung = time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func listen(t testing.TB) net.Listener {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // It would refuse the filter of dropPackets.
	l := must(config.Listen(t.Context(), "tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// server is a backend that can be made to misbehave.
type server struct {
	Backend
	listener net.Listener
	frozen   atomic.Bool
	unready  atomic.Bool

	mu    sync.Mutex // guards conns
	conns []net.Conn
}

// newServer starts a backend that answers the line "ready?" with true or false,
// and any other line with its name.
func newServer(t testing.TB, name string) *server {
	s := &server{}
	s.start(t, name, func(conn net.Conn) {
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			answer := name
			if lines.Text() == "ready?" {
				answer = fmt.Sprint(!s.unready.Load())
			}
			if !s.frozen.Load() {
				_, _ = fmt.Fprintln(conn, answer)
			}
		}
	})
	return s
}

func newServerFunc(t testing.TB, handle func(net.Conn)) *server {
	s := &server{}
	s.start(t, "custom", handle)
	return s
}

func (s *server) start(t testing.TB, name string, handle func(net.Conn)) {
	s.listener = listen(t)
	s.Backend = Backend{name, s.listener.Addr().String()}
	t.Cleanup(s.kill)
	go func() {
		for {
			conn, err := s.listener.Accept()
			if err != nil {
				return
			}
			s.mu.Lock()
			s.conns = append(s.conns, conn)
			s.mu.Unlock()
			go func() {
				handle(conn)
				_ = conn.Close()
			}()
		}
	}()
}

func (s *server) kill() {
	_ = s.listener.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.conns {
		_ = conn.Close()
	}
}

// dropPackets has the kernel discard all that is sent to s, SYNs included.
func (s *server) dropPackets() {
	drop := func(socket any) {
		// This fails only for a socket that is closed already.
		_ = must(socket.(syscall.Conn).SyscallConn()).Control(func(fd uintptr) {
			program := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
			must(0, unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, program))
		})
	}
	drop(s.listener)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.conns {
		drop(conn)
	}
}

// exchange sends a line and returns the answer.
func exchange(conn net.Conn, line string) (string, error) {
	if _, err := io.WriteString(conn, line+"\n"); err != nil {
		return "", err
	}
	answer, err := bufio.NewReaderSize(conn, 64).ReadString('\n')
	return strings.TrimSpace(answer), err
}

func askReady(ctx context.Context, address string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if answer, err := exchange(conn, "ready?"); err != nil || answer != "true" {
		return errors.Join(errors.New("not ready"), err)
	}
	return nil
}

// rig is a balancer that runs under a supervisor.
type rig struct {
	t       testing.TB
	address string
	list    event.Value[[]Backend]
	logs    *logtree.Tree
	tree    *supervisor.Tree
	stop    func()
}

// probed is a balancer that probes often and does not give up on a client.
func probed() Balancer {
	return Balancer{
		NewProbe: func(b Backend) Probe {
			return Probe{Check: func(ctx context.Context) error { return askReady(ctx, b.Address) }}
		},
		ProbeInterval:  20 * time.Millisecond,
		IdleInterval:   20 * time.Millisecond,
		ConnectTimeout: hung,
	}
}

// start runs b, and waits for it to know the servers if there are any.
func start(t testing.TB, b Balancer, servers ...*server) *rig {
	return startOn(t, b, []net.Listener{listen(t)}, servers...)
}

func startOn(t testing.TB, b Balancer, listeners []net.Listener, servers ...*server) *rig {
	r := &rig{t: t, address: listeners[0].Addr().String(), logs: logtree.New()}
	r.tree = supervisor.New(r.logs)
	b.Backends = &r.list
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := r.tree.Run(ctx, func(ctx context.Context) error { return b.Serve(ctx, listeners...) }); err != nil {
			t.Errorf("Run: %v", err)
		}
	})
	r.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(r.stop)
	if len(servers) > 0 {
		r.set(servers...)
	}
	for _, s := range servers {
		if b.NewProbe == nil {
			r.awaitNote(s.Name + " unchecked")
		} else {
			r.awaitNote(s.Name + " healthy")
		}
	}
	return r
}

func (r *rig) set(servers ...*server) {
	var list []Backend
	for _, s := range servers {
		list = append(list, s.Backend)
	}
	r.list.Set(list)
}

// awaitNote polls, since a tree has only snapshots to offer.
func (r *rig) awaitNote(part string) {
	r.t.Helper()
	var note string
	for deadline := time.Now().Add(hung); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if statuses := r.tree.Snapshot(); len(statuses) > 0 {
			note = statuses[0].Note
		}
		if strings.Contains(note, part) {
			return
		}
	}
	r.t.Fatalf("the note is %q, want it to contain %q", note, part)
}

func (r *rig) countLogs(part string) (n int) {
	for entry := range r.logs.Read(r.t.Context(), logtree.Query{Tail: -1}) {
		if strings.Contains(entry.Message, part) {
			n++
		}
	}
	return n
}

func dial(address string) *net.TCPConn {
	conn := must(net.Dial("tcp", address))
	_ = conn.SetDeadline(time.Now().Add(hung))
	return conn.(*net.TCPConn)
}

// visit makes a connection, and one exchange on it.
func visit(address string) error {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(hung))
	_, err = exchange(conn, "who?")
	return err
}

func (r *rig) dial() *net.TCPConn {
	conn := dial(r.address)
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// who names the server at the other end of conn.
func (r *rig) who(conn net.Conn) string {
	r.t.Helper()
	name, err := exchange(conn, "who?")
	if err != nil {
		r.t.Fatalf("asking through the balancer: %v", err)
	}
	return name
}

// open makes n connections, and returns the last one made to each server.
func (r *rig) open(n int) map[string]net.Conn {
	r.t.Helper()
	conns := map[string]net.Conn{}
	for range n {
		conn := r.dial()
		conns[r.who(conn)] = conn
	}
	return conns
}

// openTo returns a connection to the named server.
func (r *rig) openTo(name string) net.Conn {
	r.t.Helper()
	for range 100 {
		if conn := r.dial(); r.who(conn) == name {
			return conn
		}
	}
	r.t.Fatalf("no connection reached %s", name)
	return nil
}

// wantOnly checks that new connections succeed, and all reach one server.
func (r *rig) wantOnly(name string) {
	r.t.Helper()
	for got := range r.open(6) {
		if got != name {
			r.t.Errorf("a new connection reached %s, want %s", got, name)
		}
	}
}

func wantEnd(t testing.TB, conn net.Conn, want error) {
	t.Helper()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, want) {
		t.Errorf("the connection ended with %v, want %v", err, want)
	}
}
