package supervisor

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"

	"metropolis.local/pkg/logtree"
)

func shell(script string, args ...string) Process {
	return Process{Path: "/bin/sh", Args: append([]string{"demo", "-c", script, "demo"}, args...)}
}

// fifo returns a named pipe, by which a script waits for the test or the test
// sees a script end.
func fifo(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "fifo")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func (r running) awaitLine(prefix string) logtree.Entry {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	for e := range r.logs.Read(ctx, logtree.Query{Tail: -1, Follow: true}) {
		if strings.HasPrefix(e.Message, prefix) {
			return e
		}
	}
	r.t.Fatalf("no line starts with %q: %q", prefix, r.logged())
	return logtree.Entry{}
}

func TestProcessExitIsAnError(t *testing.T) {
	configured := shell(`echo $A $PWD`)
	configured.Env, configured.Dir = []string{"A=a"}, "/proc"
	for want, p := range map[string]Process{
		"demo ended (exit status 0)":                                     shell(`true`),
		"demo ended (exit status 0): a /proc":                            configured,
		"demo ended (signal: killed)":                                    shell(`kill -9 $$`),
		"demo ended (exit status 3): 49999 | 50000 | unended":            shell(`seq 50000; printf unended >&2; exit 3`),
		"demo ended (exit status 2): panic: oops":                        shell(`echo panic: oops; seq 9; exit 2`),
		"starting /absent: fork/exec /absent: no such file or directory": {Path: "/absent"},
	} {
		if err := p.Run(t.Context()); err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestProcessOutputKeepsItsSeverity(t *testing.T) {
	p := shell(`printf 'W0102 15:04:05.0 1 a.go:1] %0300000d\n' 0; echo 'F0102 15:04:05.0 1 a.go:1] next' >&2; exec sleep 600`)
	p.Parse = ParseKlog
	tree := run(t, p.Run)
	if e := tree.awaitLine("next"); e.Level != zapcore.FatalLevel {
		t.Errorf("a fatal line was logged at %v", e.Level)
	}
	if e := tree.awaitLine("000"); e.Level != zapcore.WarnLevel || !strings.HasSuffix(e.Message, "…") || len(tree.logged()) != 2 {
		t.Errorf("a long warning was logged at %v, with %d bytes", e.Level, len(e.Message))
	}
}

func TestProcessIsAskedToStop(t *testing.T) {
	tree := run(t, shell(`trap 'echo bye; exit' TERM; echo up; while :; do sleep 0.01; done`).Run)
	tree.awaitLine("up")
	tree.stop()
	if got := tree.logged(); !slices.Equal(got, []string{"up", "bye"}) {
		t.Errorf("logged %q", got)
	}
}

func TestProcessIsKilledIfItStays(t *testing.T) {
	p := shell(`trap '' TERM; echo up; exec sleep 6000`)
	p.StopTimeout = 10 * time.Millisecond
	tree := run(t, p.Run)
	tree.awaitLine("up")
	tree.stop()
	tree.awaitLine("killed")
}

func TestGrandchildOutlivesAStopAndCanStillWrite(t *testing.T) {
	gate := fifo(t)
	tree := run(t, shell(`(echo up; read word <"$1"; echo $word) & exec sleep 600`, gate).Run)
	tree.awaitLine("up")
	tree.stop()
	if err := os.WriteFile(gate, []byte("alive\n"), 0); err != nil {
		t.Fatal(err)
	}
	tree.awaitLine("alive")
}

func TestProcessIsHealthyOnceItsProbePasses(t *testing.T) {
	answers := make(chan error)
	p := shell(`exec sleep 600`)
	p.Ready = func(ctx context.Context) error {
		select {
		case err := <-answers:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	tree := run(t, p.Run)
	answers <- errBroken
	s, err := tree.root.status.Await(t.Context(), func(s Status) bool { return s.Note != "" })
	if err != nil || s.State != StateStarting || s.Note != "not ready: broken" {
		t.Errorf("before the probe passes: %+v, %v", s, err)
	}
	answers <- nil
	if err := tree.root.Ready(t.Context()); err != nil || tree.Snapshot()[0].Note != "" {
		t.Errorf("after the probe passes: %+v, %v", tree.Snapshot(), err)
	}
}

func TestProcessOutlivesOtherThreads(t *testing.T) {
	gate := fifo(t)
	tree := run(t, shell(`echo up; read word <"$1"; echo $word; exec sleep 600`, gate).Run)
	tree.awaitLine("up")
	for range 200 { // each of these ends the thread it lands on
		var wg sync.WaitGroup
		wg.Go(runtime.LockOSThread)
		wg.Wait()
	}
	if err := os.WriteFile(gate, []byte("alive\n"), 0); err != nil {
		t.Fatal(err)
	}
	tree.awaitLine("alive")
	if s := tree.Snapshot()[0]; s.LastError != "" {
		t.Error(s.LastError)
	}
}

func TestProcessDiesWithItsParent(t *testing.T) {
	const variable = "SUPERVISOR_TEST_FIFO"
	if path := os.Getenv(variable); path != "" {
		t.Fatal(shell(`exec >"$1"; echo $$; exec sleep 600`, path).Run(t.Context()))
	}
	path := fifo(t)
	parent := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	parent.Env = append(os.Environ(), fmt.Sprintf("%s=%s", variable, path))
	if err := parent.Start(); err != nil {
		t.Fatal(err)
	}
	pipe, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = pipe.Close() }()
	child := bufio.NewReader(pipe)
	pid, err := child.ReadString('\n')
	if err := errors.Join(err, parent.Process.Kill(), pipe.SetReadDeadline(time.Now().Add(time.Minute))); err != nil {
		t.Fatal(err)
	}
	if err := parent.Wait(); err == nil {
		t.Error("the parent ended before it was killed")
	}
	if _, err := child.ReadByte(); !errors.Is(err, io.EOF) {
		t.Errorf("process %s still holds the pipe: %v", strings.TrimSpace(pid), err)
	}
}
