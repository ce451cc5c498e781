package pid1

import (
	"errors"
	"os"
	"runtime"
	"strconv"
)

// Reservation is what a node keeps from its pods, for its own services.
type Reservation struct {
	MemoryMiB int64
	MilliCPU  int64
}

// reserve keeps the system's pages from being reclaimed for pods. The kubelet
// weighs all pods together at no more than 100 a core, so when both want the
// processors the system gets at least half.
func reserve() error {
	set := func(name string, value int64) error {
		return os.WriteFile(cgroupRoot+"/system/"+name, strconv.AppendInt(nil, value, 10), 0)
	}
	return errors.Join(
		set("memory.min", onMetal{}.Reserved().MemoryMiB<<20),
		set("cpu.weight", min(100*int64(runtime.NumCPU()), 10000)),
	)
}
