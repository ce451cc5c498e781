package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const defaultStopTimeout = 10 * time.Second

// Process is a child process as a service.
//
// It is killed if this process dies. Its own children are its business: they
// are not signalled or waited for, and what they write is still logged.
type Process struct {
	Path string
	Args []string // argv, with argv[0]; default: Path alone
	Env  []string // the whole environment; default: this process's
	Dir  string

	// StopTimeout is the time between SIGTERM and SIGKILL. The default is 10 s.
	StopTimeout time.Duration

	// Parse gives the severity and message of a line of standard output or
	// error. By default every line is logged as it is, at Info.
	Parse func(line string) (zapcore.Level, string)

	// Ready is polled for as long as the process runs, and the service is healthy
	// while it passes. A process that leaves it unanswered is killed, unless the
	// kernel shows it at work. So Ready must return, if only with an error, while
	// the process waits for something else. Without Ready, the service is healthy
	// once the process has started.
	Ready func(ctx context.Context) error
}

// Run runs the process until ctx ends, and returns ctx's error once it has
// exited. Any earlier exit, even with status 0, is an error that quotes its
// last output.
func (p Process) Run(ctx context.Context) error {
	r, w, err := os.Pipe()
	if err != nil {
		return fmt.Errorf("making a pipe for %s: %w", p.Path, err)
	}
	out := capture(r, Log(ctx), p.Parse)
	err = p.execute(ctx, w)
	_ = w.Close() // nothing was written through this copy
	last := out.finish()
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case last == "":
		return err
	default:
		return fmt.Errorf("%w: %s", err, last)
	}
}

// execute starts the process, waits until it is gone, and says how it ended.
func (p Process) execute(ctx context.Context, output *os.File) error {
	// The kernel sends Pdeathsig when the thread that forked ends, and Go ends
	// a thread when a goroutine exits locked to it. Keep all others off this one.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := p.command(ctx, output)
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("starting %s: %w", cmd.Args[0], err)
	}
	var probing sync.WaitGroup
	var hang error
	if p.Ready == nil {
		Healthy(ctx)
	} else {
		prober := &prober{probe: p.Ready, activity: func() activity { return activityOf(cmd.Process.Pid) }}
		probing.Go(func() {
			if hang = prober.run(ctx); hang != nil {
				_ = cmd.Process.Kill() // It fails only if the process has just ended.
			}
		})
	}
	err := cmd.Wait()
	stopped := ctx.Err() != nil
	cancel()
	probing.Wait()

	if cmd.ProcessState == nil {
		return fmt.Errorf("waiting for %s: %w", cmd.Args[0], err)
	}
	if hang != nil {
		return fmt.Errorf("%s was killed (%w)", cmd.Args[0], hang)
	}
	if stopped && cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
		Log(ctx).Warn("killed: it did not exit on SIGTERM", zap.Duration("timeout", cmd.WaitDelay))
	}
	return fmt.Errorf("%s ended (%s)", cmd.Args[0], cmd.ProcessState)
}

func (p Process) command(ctx context.Context, output *os.File) *exec.Cmd {
	cmd := exec.CommandContext(ctx, p.Path)
	if len(p.Args) > 0 {
		cmd.Args = p.Args
	}
	cmd.Env, cmd.Dir = p.Env, p.Dir
	cmd.Stdout, cmd.Stderr = output, output
	// In a group of its own it misses a terminal's ^C, and is stopped in its turn.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = cmp.Or(p.StopTimeout, defaultStopTimeout)
	return cmd
}
