package metrics

import (
	"errors"
	"io/fs"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/prometheus/procfs/blockdevice"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// sectorBytes is the unit of /proc/diskstats, whatever a disk's own.
const sectorBytes = 512

// host writes the kernel's figures under node_exporter's names, so that queries made for that work here.
func (p Page) host(mounts []string, log *zap.Logger) {
	p.Gauge("node_time_seconds", "The node's clock, in seconds since 1970.", float64(time.Now().UnixMilli())/1000)
	for name, write := range map[string]func(procfs.FS) error{
		"cpu":        p.processors,
		"loadavg":    p.load,
		"meminfo":    p.memory,
		"pressure":   p.pressure,
		"netdev":     p.links,
		"diskstats":  p.disks,
		"filesystem": func(procfs.FS) error { return p.fileSystems(mounts) },
	} {
		proc, err := procfs.NewDefaultFS()
		if err == nil {
			err = write(proc)
		}
		if err != nil {
			log.Warn("cannot read the host's figures", zap.String("collector", name), zap.Error(err))
		}
		p.Flag("node_scrape_collector_success", "Whether a group of the host's figures could be read.", err == nil, "collector", name)
	}
}

func (p Page) processors(proc procfs.FS) error {
	stat, err := proc.Stat()
	if err != nil {
		return err
	}
	p.Gauge("node_boot_time_seconds", "When the kernel started, in seconds since 1970.", float64(stat.BootTime))
	for number, cpu := range stat.CPU {
		for mode, seconds := range map[string]float64{
			"user": cpu.User, "nice": cpu.Nice, "system": cpu.System, "idle": cpu.Idle,
			"iowait": cpu.Iowait, "irq": cpu.IRQ, "softirq": cpu.SoftIRQ, "steal": cpu.Steal,
		} {
			p.Counter("node_cpu_seconds_total", "A processor's time in each mode.", seconds, "cpu", strconv.FormatInt(number, 10), "mode", mode)
		}
	}
	return nil
}

func (p Page) load(proc procfs.FS) error {
	load, err := proc.LoadAvg()
	if err != nil {
		return err
	}
	for minutes, average := range map[string]float64{"1": load.Load1, "5": load.Load5, "15": load.Load15} {
		p.Gauge("node_load"+minutes, "The load average over "+minutes+" min.", average)
	}
	return nil
}

func (p Page) memory(proc procfs.FS) error {
	info, err := proc.Meminfo()
	for field, bytes := range map[string]*uint64{
		"MemTotal": info.MemTotalBytes, "MemAvailable": info.MemAvailableBytes, "MemFree": info.MemFreeBytes,
		"Buffers": info.BuffersBytes, "Cached": info.CachedBytes,
	} {
		if bytes != nil {
			p.Gauge("node_memory_"+field+"_bytes", field+" in /proc/meminfo.", float64(*bytes))
		}
	}
	return err
}

func (p Page) pressure(proc procfs.FS) error {
	for _, resource := range []string{"cpu", "memory", "io"} {
		stalls, err := proc.PSIStatsForResource(resource)
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EOPNOTSUPP) {
			return nil // This kernel keeps no such figures.
		} else if err != nil {
			return err
		}
		if stalls.Some != nil {
			p.Counter("node_pressure_"+resource+"_waiting_seconds_total", "Time in which some task waited for "+resource+".", float64(stalls.Some.Total)/1e6)
		}
	}
	return nil
}

// links leaves out the pods' own, each of which would be new series. cAdvisor has those.
func (p Page) links(proc procfs.FS) error {
	links, err := proc.NetDev()
	for name, link := range links {
		if strings.HasPrefix(name, "veth") {
			continue
		}
		for what, count := range map[string]uint64{
			"receive_bytes": link.RxBytes, "receive_packets": link.RxPackets, "receive_errs": link.RxErrors, "receive_drop": link.RxDropped,
			"transmit_bytes": link.TxBytes, "transmit_packets": link.TxPackets, "transmit_errs": link.TxErrors, "transmit_drop": link.TxDropped,
		} {
			p.Counter("node_network_"+what+"_total", "A link's "+what+" in /proc/net/dev.", float64(count), "device", name)
		}
	}
	return err
}

// disks leaves out loop devices, which come and go with volumes.
func (p Page) disks(procfs.FS) error {
	block, err := blockdevice.NewDefaultFS()
	if err != nil {
		return err
	}
	disks, err := block.ProcDiskstats()
	for _, disk := range disks {
		if strings.HasPrefix(disk.DeviceName, "loop") {
			continue
		}
		device := []string{"device", disk.DeviceName}
		p.Counter("node_disk_reads_completed_total", "Reads from a disk.", float64(disk.ReadIOs), device...)
		p.Counter("node_disk_writes_completed_total", "Writes to a disk.", float64(disk.WriteIOs), device...)
		p.Counter("node_disk_read_bytes_total", "Bytes read from a disk.", float64(disk.ReadSectors*sectorBytes), device...)
		p.Counter("node_disk_written_bytes_total", "Bytes written to a disk.", float64(disk.WriteSectors*sectorBytes), device...)
		p.Counter("node_disk_io_time_seconds_total", "Time in which a disk was busy.", float64(disk.IOsTotalTicks)/1000, device...)
	}
	return err
}

func (p Page) fileSystems(mounts []string) error {
	for _, mount := range mounts {
		var stat unix.Statfs_t
		if err := unix.Statfs(mount, &stat); err != nil {
			return &fs.PathError{Op: "statfs", Path: mount, Err: err}
		}
		at, block := []string{"mountpoint", mount}, float64(stat.Frsize)
		p.Gauge("node_filesystem_size_bytes", "A file system's size.", float64(stat.Blocks)*block, at...)
		p.Gauge("node_filesystem_avail_bytes", "A file system's free space, less its reserve.", float64(stat.Bavail)*block, at...)
		p.Gauge("node_filesystem_files", "A file system's inodes.", float64(stat.Files), at...)
		p.Gauge("node_filesystem_files_free", "A file system's free inodes.", float64(stat.Ffree), at...)
		p.Flag("node_filesystem_readonly", "Whether a file system refuses writes.", stat.Flags&unix.ST_RDONLY != 0, at...)
	}
	return nil
}
