package pid1

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestKernelUsageIncludesThisProcess(t *testing.T) {
	var own unix.Rusage
	var info unix.Sysinfo_t
	if unix.Getrusage(unix.RUSAGE_SELF, &own) != nil || unix.Sysinfo(&info) != nil {
		t.Fatal("the kernel gives no figures to compare with")
	}
	busy, memory, err := kernelUsage()
	if err != nil || busy < time.Duration(own.Utime.Nano()) || memory < 1<<20 || memory > info.Totalram*uint64(info.Unit) {
		t.Errorf("got %v, %d bytes and %v", busy, memory, err)
	}
}

func TestReadCount(t *testing.T) {
	path := filepath.Join(t.TempDir(), "memory.stat")
	if err := os.WriteFile(path, []byte("anon_thp 1\ninactive_anon 2\nanon 3\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if n, err := readCount(path, "anon "); n != 3 || err != nil {
		t.Errorf("got %d and %v, want 3", n, err)
	}
	if n, err := readCount(path, "file "); err == nil {
		t.Errorf("got %d from a line that is not there", n)
	}
}
