package consensus

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// RunApart runs this program under the name in args[0], since damaged data can make etcd's libraries
// panic, exit, or fault on a mapping. An error has the first line of its stderr, and wraps its exec.ExitError.
func RunApart(ctx context.Context, stdout io.Writer, args ...string) error {
	var said bytes.Buffer
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Args, cmd.Stdout, cmd.Stderr = args, stdout, &said
	// The kernel sends this signal when the starting thread ends.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Run(); err != nil {
		cause, _, _ := strings.Cut(strings.TrimSpace(said.String()), "\n")
		return fmt.Errorf("%.300s (%w)", cause, err)
	}
	return nil
}

// Apart is the body of a program that RunApart runs, and returns its exit status.
func Apart(work func(context.Context, *zap.Logger) error) int {
	lastWords := zapcore.NewCore(zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message"}), os.Stderr, zap.PanicLevel)
	if err := work(context.Background(), zap.New(lastWords)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}
