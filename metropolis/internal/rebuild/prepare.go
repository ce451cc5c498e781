package rebuild

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"metropolis.local/metropolis/internal/consensus"
	"metropolis.local/metropolis/internal/storage"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// Program is the name under which the multi-call binary must run Main.
const Program = "etcd-rebuild"

// prepare turns source into outputDir, in a process that damaged data may crash.
func prepare(ctx context.Context, order *storedv1.RebuildOrder) (*storedv1.Rebuilt, error) {
	if err := storage.Save(orderFile, order); err != nil {
		return nil, err
	}
	var said bytes.Buffer
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Args, cmd.Stderr = []string{Program}, &said
	// The kernel sends this signal when the starting thread ends.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Run(); err != nil {
		cause, _, _ := strings.Cut(strings.TrimSpace(said.String()), "\n")
		return nil, fmt.Errorf("%.500s (%w)", cause, err)
	}
	rebuilt := &storedv1.Rebuilt{}
	return rebuilt, storage.Load(outcomeFile, rebuilt)
}

// Main is the process that prepares a rebuild, and returns its exit status. If it fails, the first
// line of its output says why.
func Main() int {
	lastWords := zapcore.NewCore(zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message"}), os.Stderr, zap.PanicLevel)
	if err := carryOut(context.Background(), zap.New(lastWords)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

func carryOut(ctx context.Context, log *zap.Logger) error {
	var order storedv1.RebuildOrder
	if err := storage.Load(orderFile, &order); err != nil {
		return err
	}
	rebuilt, err := consensus.Rebuild(ctx, source, outputDir, &order, log)
	if err != nil {
		return err
	}
	if err := storage.RemoveTree(source); err != nil {
		return err
	}
	return storage.Save(outcomeFile, rebuilt)
}
