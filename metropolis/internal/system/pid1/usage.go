package pid1

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "metropolis.local/proto/metropolis/v1"
)

// Usage reads what this node and its pods use of the machine.
func Usage() (*pb.GetUsageResponse, error) {
	var info unix.Sysinfo_t
	var uptime unix.Timespec
	var disk unix.Statfs_t
	if err := errors.Join(unix.Sysinfo(&info), unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime), unix.Statfs("/var", &disk)); err != nil {
		return nil, err
	}
	busy, memory, err := Current().usage()
	if err != nil {
		return nil, err
	}
	used := disk.Blocks - disk.Bfree
	return &pb.GetUsageResponse{
		Uptime:           durationpb.New(time.Duration(uptime.Nano())),
		ProcessorTime:    durationpb.New(busy),
		Processors:       uint32(runtime.NumCPU()),
		LoadAverage:      float64(info.Loads[0]) / (1 << unix.SI_LOAD_SHIFT),
		MemoryUsedBytes:  memory,
		MemoryTotalBytes: info.Totalram * uint64(info.Unit),
		DiskUsedBytes:    used * uint64(disk.Frsize),
		DiskTotalBytes:   (used + disk.Bavail) * uint64(disk.Frsize),
	}, nil
}

// kernelUsage counts all that runs on this kernel.
func kernelUsage() (busy time.Duration, memory uint64, err error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, 0, err
	}
	stat, statErr := proc.Stat()
	info, infoErr := proc.Meminfo()
	if err := errors.Join(statErr, infoErr); err != nil {
		return 0, 0, err
	}
	if info.MemTotalBytes == nil || info.MemAvailableBytes == nil {
		return 0, 0, errors.New("/proc/meminfo lacks MemTotal or MemAvailable")
	}
	cpu := stat.CPUTotal
	seconds := cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ
	return time.Duration(seconds * float64(time.Second)), *info.MemTotalBytes - *info.MemAvailableBytes, nil
}

// cgroupUsage counts what runs in this cgroup namespace.
func cgroupUsage() (busy time.Duration, memory uint64, err error) {
	_, v1, err := OwnCgroups()
	if err != nil {
		return 0, 0, err
	}
	if v1 {
		nanoseconds, busyErr := readCount(cgroupRoot+"/cpuacct/cpuacct.usage", "")
		memory, err = readCount(cgroupRoot+"/memory/memory.stat", "total_rss ")
		return time.Duration(nanoseconds), memory, errors.Join(busyErr, err)
	}
	microseconds, busyErr := readCount(cgroupRoot+"/cpu.stat", "usage_usec ")
	memory, err = readCount(cgroupRoot+"/memory.stat", "anon ")
	return time.Duration(microseconds) * time.Microsecond, memory, errors.Join(busyErr, err)
}

// readCount returns the number on the first line of a file that begins with prefix.
func readCount(path, prefix string) (uint64, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(data)) {
		if number, ok := strings.CutPrefix(line, prefix); ok {
			return strconv.ParseUint(strings.TrimSpace(number), 10, 64)
		}
	}
	return 0, fmt.Errorf("%s has no line that begins with %q", path, prefix)
}
