package clock

import (
	"context"
	"encoding/binary"
	"net"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"metropolis.local/pkg/event"
)

const (
	year = 365 * 24 * time.Hour
	// hung bounds every wait, and is how far a measurement may be off on a busy machine.
	hung = time.Minute
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A server speaks NTP on loopback. It is ahead of the real clock by an offset.
type server struct {
	address string
	stratum atomic.Uint32 // 0 is a refusal
}

func serve(t *testing.T, offset time.Duration) *server {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := &server{address: conn.LocalAddr().String()}
	s.stratum.Store(2)
	var serving sync.WaitGroup
	t.Cleanup(func() { _ = conn.Close(); serving.Wait() })
	serving.Go(func() {
		for request := make([]byte, 48); ; {
			_, client, err := conn.ReadFrom(request)
			if err != nil {
				return
			}
			const version4Server, secondsTo1970 = 4<<3 | 4, 2208988800
			now := time.Now().Add(offset)
			stamp := binary.BigEndian.AppendUint64(nil, uint64(now.Unix()+secondsTo1970)<<32|uint64(now.Nanosecond())<<32/1e9)
			reply := append([]byte{version4Server, byte(s.stratum.Load())}, make([]byte, 14)...)
			for _, part := range [][]byte{stamp, request[40:], stamp, stamp} { // reference, origin, receive, transmit
				reply = append(reply, part...)
			}
			_, _ = conn.WriteTo(reply, client)
		}
	})
	return s
}

// A machine runs a Clock whose corrections are only recorded: no test may set the real one.
type machine struct {
	Clock
	t           *testing.T
	corrections chan correction
	stop        func()
}

type correction struct {
	how string
	by  time.Duration
}

func boot(t *testing.T, built time.Time, file string, servers ...string) *machine {
	m := &machine{t: t, corrections: make(chan correction, 100)}
	record := func(how string) func(time.Duration) error {
		return func(by time.Duration) error { m.corrections <- correction{how, by}; return nil }
	}
	m.Clock = Clock{Built: built, File: file, Servers: new(event.Value[[]string]), Leaps: new(event.Value[int]), Step: record("step"), Slew: record("slew")}
	m.Servers.Set(servers)
	ctx, cancel := context.WithTimeout(t.Context(), hung)
	var running sync.WaitGroup
	running.Go(func() { _ = m.Run(ctx) })
	m.stop = func() { cancel(); running.Wait() }
	t.Cleanup(m.stop)
	if _, err := m.Leaps.Await(ctx, nil); err != nil {
		t.Fatal("the clock holds up the boot")
	}
	return m
}

func (m *machine) expect(how string, by time.Duration) {
	m.t.Helper()
	select {
	case got := <-m.corrections:
		if got.how != how || (got.by-by).Abs() > hung {
			m.t.Errorf("got a %s by %s, want a %s by %s", got.how, got.by, how, by)
		}
	case <-time.After(hung):
		m.t.Fatalf("no %s by %s", how, by)
	}
}

func (m *machine) expectEnd(leaps int) {
	m.t.Helper()
	m.stop()
	if len(m.corrections) > 0 || m.Leaps.Get() != leaps {
		m.t.Errorf("%d more corrections and %d leaps, want none and %d", len(m.corrections), m.Leaps.Get(), leaps)
	}
}

func TestFloorFollowsNTPEitherWay(t *testing.T) {
	file, past := filepath.Join(t.TempDir(), "clock"), time.Now().Add(-5*year)
	boot(t, past, file).expectEnd(0)

	t.Log("a clock from before the build")
	m := boot(t, time.Now().Add(year), file)
	m.expect("step", year)
	m.expectEnd(0)

	t.Log("NTP says that it is years behind")
	m = boot(t, past, file, serve(t, 12*year).address)
	m.expect("step", 12*year)
	m.expectEnd(1)

	t.Log("the next boot starts there, and NTP takes it back")
	m = boot(t, past, file, serve(t, -3*year).address)
	m.expect("step", 12*year)
	m.expect("step", -3*year)
	m.expectEnd(1)
	boot(t, past, file).expectEnd(0)
}

func TestLateServer(t *testing.T) {
	s := serve(t, year)
	s.stratum.Store(0)
	m := boot(t, time.Time{}, filepath.Join(t.TempDir(), "clock"), s.address)
	if len(m.corrections) > 0 {
		t.Fatal("a refusal was taken for the time")
	}
	s.stratum.Store(2)
	m.expect("step", year)
	m.expectEnd(1)
}

func TestOneWrongServerIsOutvoted(t *testing.T) {
	m := boot(t, time.Time{}, filepath.Join(t.TempDir(), "clock"))
	m.Servers.Set([]string{serve(t, -year).address, serve(t, time.Hour).address, serve(t, time.Hour).address})
	m.expect("step", time.Hour)
}

func TestSmallErrorsAreSlewed(t *testing.T) {
	m := boot(t, time.Time{}, filepath.Join(t.TempDir(), "clock"))
	m.stop()
	for _, want := range []correction{{"slew", -100 * time.Millisecond}, {"step", -2 * time.Second}} {
		if err := m.correct(t.Context(), want.by); err != nil {
			t.Fatal(err)
		}
		m.expect(want.how, want.by)
	}
	m.expectEnd(0)
}
