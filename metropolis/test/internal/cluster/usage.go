package cluster

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Usage is what some processes take. Memory is in MiB.
type Usage struct {
	// PSS counts a page that n processes map as 1/n for each.
	PSS, Anonymous float64
	// CPU includes the children that they have reaped.
	CPU time.Duration
}

// clockTick is the unit of /proc/PID/stat on every architecture.
const clockTick = 10 * time.Millisecond

// UsageOf adds up the processes that still live.
func UsageOf(processes ...Process) (u Usage) {
	for _, p := range processes {
		for line := range strings.Lines(p.read("smaps_rollup")) {
			switch fields := strings.Fields(line); fields[0] {
			case "Pss:":
				u.PSS += number(fields[1]) / 1024
			case "Pss_Anon:":
				u.Anonymous += number(fields[1]) / 1024
			}
		}
		stat := p.read("stat")
		if fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:]); len(fields) > 0 {
			for _, ticks := range fields[11:15] { // utime, stime, cutime and cstime
				u.CPU += time.Duration(number(ticks)) * clockTick
			}
		}
	}
	return u
}

func number(text string) float64 {
	n, err := strconv.ParseFloat(text, 64)
	if err != nil {
		panic(fmt.Sprint("/proc has changed its format: ", err))
	}
	return n
}

// HostProcess returns a child of the test, for UsageOf.
func HostProcess(child *os.Process) Process { return Process{dir: fmt.Sprint("/proc/", child.Pid)} }

// Resident returns the MiB that the processes would take on a machine of their own: each page that
// any of them maps counts in full, once.
func Resident(t *testing.T, processes ...Process) float64 {
	t.Helper()
	const present, frameMask = 1 << 63, 1<<55 - 1
	size := int64(os.Getpagesize())
	frames := map[uint64]bool{}
	for _, p := range processes {
		pagemap, err := os.Open(filepath.Join(p.dir, "pagemap"))
		if err != nil {
			continue // It has ended.
		}
		for line := range strings.Lines(p.read("maps")) {
			var from, to uint64
			var access string
			_, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &access)
			Must(t, err)
			if access[0] != 'r' { // Go reserves much, and uses none of it.
				continue
			}
			entries := make([]byte, 8*int64(to-from)/size)
			n, _ := pagemap.ReadAt(entries, 8*int64(from/uint64(size)))
			for rest := bytes.NewBuffer(entries[:n]); rest.Len() > 0; {
				if entry := binary.NativeEndian.Uint64(rest.Next(8)); entry&present != 0 {
					frames[entry&frameMask] = true
				}
			}
		}
		Must(t, pagemap.Close())
	}
	if len(frames) < 2 {
		t.Fatal("the kernel hides page frames from a process without CAP_SYS_ADMIN")
	}
	return float64(int64(len(frames))*size) / (1 << 20)
}
