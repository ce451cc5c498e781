//go:build linux

package devices

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Block is a disk, or a drive with a medium in it.
type Block struct {
	Name, Model, Serial, WWID string
	Size                      int64
	SectorSize                int
	ReadOnly                  bool

	dir string
}

// Blocks lists the disks by name. It leaves out those that software makes, like loop devices.
func Blocks() []Block { return blocks("/sys") }

func blocks(sysfs string) (all []Block) {
	dirs, _ := filepath.Glob(sysfs + "/block/*") // the pattern is sound
	for _, dir := range dirs {
		read := func(name string) string { return attribute(filepath.Join(dir, name)) }
		number := func(name string) int64 {
			n, _ := strconv.ParseInt(read(name), 10, 64) // zero if absent
			return n
		}
		if _, err := os.Stat(dir + "/device"); err != nil || number("size") == 0 || number("hidden") != 0 {
			continue
		}
		// SCSI and SATA disks give their serial number as a page with a header.
		page, _ := os.ReadFile(dir + "/device/vpd_pg80")
		all = append(all, Block{
			Name:       filepath.Base(dir),
			Model:      read("device/model"),
			Serial:     cmp.Or(read("serial"), read("device/serial"), strings.Trim(string(page[min(4, len(page)):]), " \x00")),
			WWID:       cmp.Or(read("wwid"), read("device/wwid")),
			Size:       number("size") * 512, // whatever the sector size
			SectorSize: int(number("queue/logical_block_size")),
			ReadOnly:   number("ro") != 0 || read("device/type") == "5", // an optical drive
			dir:        dir,
		})
	}
	return all
}

// Path is the device file.
func (b Block) Path() string { return "/dev/" + b.Name }

// Partitions returns the device files of the partitions that the kernel knows, by number.
func (b Block) Partitions() map[int]string {
	partitions := map[int]string{}
	files, _ := filepath.Glob(b.dir + "/*/partition")
	for _, file := range files {
		if number, err := strconv.Atoi(attribute(file)); err == nil {
			partitions[number] = "/dev/" + filepath.Base(filepath.Dir(file))
		}
	}
	return partitions
}
