package runner

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A story keeps about two thirds of a processor busy. More at once only makes each idle cluster live longer.
// Each takes up to 2 GiB of memory, which is why there are no more than six.
var slots = flag.Int("slots", min(3*runtime.GOMAXPROCS(0)/2, 6), "how many ordinary stories run at once on this machine")

// Share is how many of the machine's slots a test takes.
type Share int

// The shares that tests take.
const (
	// Idle is for a test that starts no cluster, or whose cluster only waits.
	Idle Share = 0
	// Ordinary is for a story of a few nodes.
	Ordinary Share = 1
	// Heavy is for a test that keeps a processor busy, or holds the product to a bound on time.
	Heavy Share = 2
	// Alone is for a test that needs the whole machine, such as a measurement.
	Alone Share = 1 << 30
)

// slotsFile has no content. Slot N is a lock on its byte N, which the kernel drops when the holder
// dies. Byte 0 is held while slots are gathered, so that small shares cannot starve a large one.
var slotsFile = "/run/metropolis-tests.lock"

// queue gives out slots in the order in which one process's tests joined it.
type queue struct{ last chan struct{} }

// turn is a place in a queue. Each channel closes once its test has got its slots.
type turn struct{ previous, own chan struct{} }

func (q *queue) join() turn {
	t := turn{q.last, make(chan struct{})}
	q.last = t.own
	return t
}

// take waits for the turn, and then for the slots.
func (t turn) take(share Share) (release func(), err error) {
	if t.previous != nil {
		<-t.previous
	}
	defer close(t.own)
	file, err := os.OpenFile(slotsFile, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("these tests make namespaces, which needs root; run them with make: %w", err)
	}
	release = func() { _ = file.Close() } // Nothing was written.
	if err := gather(file, min(int(share), *slots)); err != nil {
		release()
		return nil, fmt.Errorf("locking %s: %w", slotsFile, err)
	}
	return release, nil
}

func gather(file *os.File, want int) error {
	if want == 0 {
		return nil
	}
	lock := func(command int, kind int16, offset int) error {
		return unix.FcntlFlock(file.Fd(), command, &unix.Flock_t{Type: kind, Start: int64(offset), Len: 1})
	}
	if err := lock(unix.F_OFD_SETLKW, unix.F_WRLCK, 0); err != nil {
		return err
	}
	// The kernel cannot wait for whichever of several locks is free first. To lock a held slot again succeeds.
	for tick := time.Tick(100 * time.Millisecond); ; <-tick {
		held := 0
		for slot := 1; slot <= *slots; slot++ {
			if err := lock(unix.F_OFD_SETLK, unix.F_WRLCK, slot); err == nil {
				held++
			} else if !errors.Is(err, unix.EAGAIN) {
				return err
			}
			if held == want {
				return lock(unix.F_OFD_SETLK, unix.F_UNLCK, 0)
			}
		}
	}
}
