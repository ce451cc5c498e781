package runner

import (
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { Main(m, Idle, nil) }

func TestOnlyLoopbackIsReachable(t *testing.T) {
	links, err := net.Interfaces()
	if err != nil {
		t.Fatal(err)
	}
	for _, link := range links {
		// A kernel with tunnel drivers puts a link of each into every namespace, and leaves it down.
		if up, loopback := link.Flags&net.FlagUp != 0, link.Flags&net.FlagLoopback != 0; up != loopback {
			t.Fatalf("the link %s is %s", link.Name, link.Flags)
		}
	}
	// To connect a UDP socket looks for a route, and sends nothing.
	if _, err := net.Dial("udp", "192.0.2.1:9"); !errors.Is(err, unix.ENETUNREACH) {
		t.Errorf("dialling out: got %v, want no route", err)
	}
}

// These two would fail if they shared a namespace, or a process.
func TestOneHoldsAPort(t *testing.T)           { holdPort(t) }
func TestAnotherHoldsTheSamePort(t *testing.T) { holdPort(t) }

func holdPort(t *testing.T) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0) // It stays open until the process ends.
	if err := errors.Join(err, unix.Bind(socket, &unix.SockaddrInet4{Port: 7835})); err != nil {
		t.Fatal(os.NewSyscallError("bind", err))
	}
}

func TestSharesNeverExceedTheSlots(t *testing.T) {
	slotsFile, *slots = filepath.Join(t.TempDir(), "lock"), 3
	random := rand.New(rand.NewPCG(1, 2))
	var processes [3]queue
	var taken atomic.Int64
	var tests sync.WaitGroup
	for range 20 {
		turn := processes[random.IntN(len(processes))].join()
		share := []Share{Idle, Ordinary, Heavy, Alone}[random.IntN(4)]
		tests.Go(func() {
			release, err := turn.take(share)
			if err != nil {
				t.Error(err)
				return
			}
			defer release()
			size := int64(min(share, 3))
			defer taken.Add(-size)
			if now := taken.Add(size); now > 3 {
				t.Errorf("%d of 3 slots are taken", now)
			}
			time.Sleep(20 * time.Millisecond) // It stands for the test's work.
		})
	}
	tests.Wait()
}
