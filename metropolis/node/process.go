package node

import (
	"runtime"
	"runtime/debug"
	"time"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
)

const (
	startupTime         = 15 * time.Second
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
	time.Sleep(startupTime)
	runtime.KeepAlive(ballast)
	debug.FreeOSMemory()
}
