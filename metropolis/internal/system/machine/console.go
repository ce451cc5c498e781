package machine

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"go.uber.org/zap/zapcore"

	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

// consoleLimit bounds the console when it is a file.
const consoleLimit = 4 << 20

// Console returns the service that copies to the console what the node itself says. The components
// that it runs say more than a serial line carries, and the summary quotes one that fails.
func Console(logs *logtree.Tree) supervisor.Service {
	return func(ctx context.Context) error {
		supervisor.Healthy(ctx)
		for entry := range logs.Read(ctx, logtree.Query{MinLevel: zapcore.InfoLevel, Tail: -1, Follow: true}) {
			show(os.Stdout, entry)
		}
		return ctx.Err()
	}
}

func show(console io.Writer, e logtree.Entry) {
	if chatty(e.Path) {
		return
	}
	// A console that fails is no reason to disturb the node.
	_, _ = fmt.Fprintf(console, "%s %-5s %s: %s\n",
		e.Time.UTC().Format("15:04:05.000"), e.Level.CapitalString(), e.Path, printable(e.Message))
}

// chatty reports whether a log path holds another project's output.
func chatty(path string) bool {
	switch strings.TrimPrefix(path[strings.LastIndexByte(path, '.')+1:], "kube-") {
	case "etcd", "containerd", "apiserver", "audit", "controller-manager", "scheduler", "kubelet", "proxy":
		return true
	}
	return false
}

// printable makes text one line that cannot drive a terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}

// boundedFile appends to a file, and drops its older half when it passes limit.
// Anything but a regular file has no size, and is only written to.
type boundedFile struct {
	file  *os.File // open for reading and appending
	limit int64
}

// Write never fails: on a full disk the output is lost, and its writers go on.
func (b boundedFile) Write(p []byte) (int, error) {
	if info, err := b.file.Stat(); err == nil && info.Size()+int64(len(p)) > b.limit {
		kept := make([]byte, b.limit/2)
		n, _ := b.file.ReadAt(kept, max(0, info.Size()-b.limit/2))
		_, kept, _ = bytes.Cut(kept[:n], []byte("\n"))
		if b.file.Truncate(0) == nil {
			_, _ = b.file.Write(kept)
		}
	}
	_, _ = b.file.Write(p)
	return len(p), nil
}
