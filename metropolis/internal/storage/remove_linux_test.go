package storage

import (
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// plant makes the given files in a new working directory.
func plant(t *testing.T, files ...string) {
	t.Chdir(t.TempDir())
	for _, file := range files {
		must(0, WriteDerived(file, nil))
	}
}

func wantLeft(t *testing.T, want string) {
	t.Helper()
	var left []string
	must(0, filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		left = append(left, path)
		return err
	}))
	if got := strings.Join(left[1:], " "); got != want {
		t.Errorf("%q is left, want %q", got, want)
	}
}

func TestRemoveTreeFollowsNoLink(t *testing.T) {
	plant(t, "tree/deep/file", "slash/file", "kept/file")
	must(0, os.Symlink("../kept", "tree/link"))
	must(0, os.Symlink("kept", "link"))
	for _, path := range []string{"tree", "slash/", "link", "absent", "absent/too"} {
		if err := RemoveTree(path); err != nil {
			t.Error(err)
		}
	}
	wantLeft(t, "kept kept/file")
}

func TestRemoveTreeNeedsAName(t *testing.T) {
	plant(t, "parent/child/file")
	t.Chdir("parent/child")
	for _, path := range []string{"", ".", ".."} {
		if RemoveTree(path) == nil {
			t.Errorf("%q was accepted", path)
		}
	}
	wantLeft(t, "file")
}

func TestRemoveTreeStopsAtABindMount(t *testing.T) {
	plant(t, "tree/file", "tree/mount/covered", "volume/data")
	var mounting, removing error
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // The thread ends with the goroutine, and the namespace with the thread.
		if mounting = unix.Unshare(unix.CLONE_NEWNS); mounting != nil {
			return
		}
		if mounting = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); mounting != nil {
			return
		}
		if mounting = unix.Mount("volume", "tree/mount", "", unix.MS_BIND, ""); mounting != nil {
			return
		}
		removing = RemoveTree("tree")
		mounting = unix.Unmount("tree/mount", 0)
	}()
	<-done
	if mounting != nil {
		t.Fatalf("mounting, which takes root: %v", mounting)
	}
	if removing == nil || !strings.Contains(removing.Error(), "tree/mount: something is mounted") {
		t.Errorf("got %v", removing)
	}
	wantLeft(t, "tree tree/mount tree/mount/covered volume volume/data")
}
