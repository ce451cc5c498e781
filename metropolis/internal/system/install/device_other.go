//go:build !linux

package install

import (
	"fmt"
	"os"
)

func openDisk(path string) (*os.File, string, error) {
	return nil, "", fmt.Errorf("%s: metroctl writes disks only on Linux; write a file, and copy it with this system's disk tool", path)
}

func flush(f *os.File) error { return f.Sync() }
