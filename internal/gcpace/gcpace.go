//go:build linux

// Package gcpace suits a program's garbage collector to its load. A node's programs mostly idle on
// heaps that live on, where collecting sooner costs little. Under load it would cost throughput.
package gcpace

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
	// A second with more computing than this is a busy one.
	busySecond = 300 * time.Millisecond
	// A program is calm after so many seconds in a row that are not.
	calmSeconds = 15

	maxStartupSeconds = 60
	// ballastBytes spares a heap many collections while it is small. It is never touched, so it takes
	// no memory. A higher GOGC would do too, but scatters what lives on over many more pages.
	ballastBytes = 96 << 20
)

// Run keeps GOGC at whenBusy under load, and at Lean at the start and otherwise. It never returns.
func Run(whenBusy int) {
	load := load(isNextSecondBusy)
	ballast := make([]byte, ballastBytes)
	debug.SetGCPercent(Lean)
	load.awaitCalm(maxStartupSeconds)
	runtime.KeepAlive(ballast)
	debug.FreeOSMemory()
	for {
		load.awaitBusy()
		debug.SetGCPercent(whenBusy)
		load.awaitCalm(math.MaxInt)
		debug.SetGCPercent(Lean)
	}
}

// load lets a second pass, and reports whether it was a busy one.
type load func() bool

func (busy load) awaitBusy() {
	for !busy() {
	}
}

func (busy load) awaitCalm(maxSeconds int) {
	for calm := 0; calm < calmSeconds && maxSeconds > 0; maxSeconds-- {
		if calm++; busy() {
			calm = 0
		}
	}
}

func isNextSecondBusy() bool {
	before := processorTime()
	time.Sleep(time.Second)
	return processorTime()-before > busySecond
}

func processorTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
