package machine

import (
	"errors"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// Reservation is what a node keeps from its pods, for its own services.
type Reservation struct {
	MemoryMiB int64
	MilliCPU  int64
}

// Reserved returns this node's reservation. The kubelet takes it off what pods
// may use, and on a machine Init also has the kernel protect it.
func Reserved() Reservation {
	var info unix.Sysinfo_t
	if !OnMetal() || unix.Sysinfo(&info) != nil {
		return Reservation{MemoryMiB: 512}
	}
	return Reservation{
		MemoryMiB: min(512+int64(info.Totalram)*int64(info.Unit)>>20/8, 4096),
		MilliCPU:  min(200+50*int64(runtime.NumCPU()), 2000),
	}
}

// reserve keeps the system's pages from being reclaimed for pods. The kubelet
// weighs all pods together at no more than 100 a core, so when both want the
// processors the system gets at least half.
func reserve() error {
	set := func(name string, value int64) error {
		return os.WriteFile(cgroupRoot+"/system/"+name, strconv.AppendInt(nil, value, 10), 0)
	}
	return errors.Join(
		set("memory.min", Reserved().MemoryMiB<<20),
		set("cpu.weight", min(100*int64(runtime.NumCPU()), 10000)),
	)
}
