package node

import (
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
)

const (
	// A program has started once it spends less than a quarter of a period computing.
	startupPeriod       = 15 * time.Second
	startupPeriods      = 20
	startupBallastBytes = 96 << 20
)

// PrepareProcess must come first in every program on a node, Kubernetes' own included.
func PrepareProcess() {
	credentials.ReloadPromptly()
	go easeStartup()
}

// easeStartup keeps the garbage collector calm while a program starts, when the heap is small and
// grows fast. The ballast is never touched, so it takes no memory. Unlike a higher GOGC, it adds
// a fixed headroom, and so is also safe for an apiserver that loads a large cluster.
func easeStartup() {
	ballast := make([]byte, startupBallastBytes)
	for range startupPeriods {
		before := processorTime()
		if time.Sleep(startupPeriod); processorTime()-before < startupPeriod/4 {
			break
		}
	}
	runtime.KeepAlive(ballast)
	debug.FreeOSMemory()
}

func processorTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
