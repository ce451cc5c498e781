//go:build linux

// Package pace suits Go's runtime to a program's load. A node's programs mostly idle: on heaps that
// live on, where collecting sooner costs little, and between timers, each of which would wake a second
// thread to look for work. Under load, either economy would cost throughput.
package pace

import (
	"math"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"
)

// Values for GOGC.
const (
	Lean    = 40
	Default = 100
)

const (
	// A second is a busy one if it has more computing than burst, or if it and the one before both have
	// more than steady. One collection of an idle heap is neither.
	burst, steady = 300 * time.Millisecond, 100 * time.Millisecond
	// A program is calm after so many seconds in a row that are not busy.
	calmSeconds = 15

	maxStartupSeconds = 60
	// ballastBytes spares a heap many collections while it is small. It is never touched, so it takes
	// no memory. A higher GOGC would do too, but scatters what lives on over many more pages.
	ballastBytes = 96 << 20
)

// Run gives a busy program all processors and a GOGC of whenBusy, and a calm one a single processor
// and Lean. It never returns.
func Run(whenBusy int) {
	load := load{next: costOfNextSecond}
	ballast := make([]byte, ballastBytes)
	debug.SetGCPercent(Lean)
	load.awaitCalm(maxStartupSeconds)
	runtime.KeepAlive(ballast)
	debug.FreeOSMemory()
	for {
		runtime.GOMAXPROCS(1)
		load.awaitBusy()
		runtime.SetDefaultGOMAXPROCS()
		debug.SetGCPercent(whenBusy)
		load.awaitCalm(math.MaxInt)
		debug.SetGCPercent(Lean)
	}
}

type load struct {
	next func() time.Duration // lets a second pass, and returns the computing in it
	last time.Duration
}

func (l *load) isNextSecondBusy() bool {
	before := l.last
	l.last = l.next()
	return l.last > burst || min(before, l.last) > steady
}

func (l *load) awaitBusy() {
	for !l.isNextSecondBusy() {
	}
}

func (l *load) awaitCalm(maxSeconds int) {
	for calm := 0; calm < calmSeconds && maxSeconds > 0; maxSeconds-- {
		if calm++; l.isNextSecondBusy() {
			calm = 0
		}
	}
}

func costOfNextSecond() time.Duration {
	before := processorTime()
	time.Sleep(time.Second)
	return processorTime() - before
}

func processorTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
