package volumes

import (
	"context"
	"errors"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/sandbox"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

// TestMain runs the tests as PID 1 of fresh namespaces, with a /dev and a
// /var/lib of their own. Under the name of a holder, this binary is one.
func TestMain(m *testing.M) {
	if os.Args[0] == holderName {
		time.Sleep(time.Hour)
		return
	}
	sandbox.Enter(sandbox.Mounts | sandbox.Processes)
	if err := isolate(); err != nil {
		panic(err)
	}
	m.Run()
}

func isolate() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	for _, m := range [][2]string{{"proc", "/proc"}, {"tmpfs", "/dev"}, {"tmpfs", "/run"}} {
		if err := unix.Mount(m[0], m[1], m[0], 0, ""); err != nil {
			return err
		}
	}
	return errors.Join(
		unix.Mknod(os.DevNull, unix.S_IFCHR|0o666, int(unix.Mkdev(1, 3))),
		os.Symlink("/proc/self/exe", "/run/pause"),
		os.Setenv("PATH", "/run:/usr/sbin:/usr/bin:/sbin:/bin"),
	)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// eventually waits for what another goroutine, or the kernel, does in its own time.
func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for", what)
		}
	}
}

// supervise runs a service until stop, or the end of the test.
func supervise(t *testing.T, service supervisor.Service) (tree *supervisor.Tree, stop func()) {
	tree = supervisor.New(logtree.New())
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		_ = tree.Run(ctx, func(ctx context.Context) error {
			err := service(ctx)
			if ctx.Err() == nil {
				t.Errorf("the service ended: %v", err)
			}
			return err
		})
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return tree, stop
}
