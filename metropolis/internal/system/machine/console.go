package machine

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"go.uber.org/zap/zapcore"

	"metropolis.local/metropolis/internal/system/pid1"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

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
		e.Time.UTC().Format("15:04:05.000"), e.Level.CapitalString(), e.Path, pid1.Printable(e.Message))
}

// chatty reports whether a log path holds another project's output.
func chatty(path string) bool {
	switch strings.TrimPrefix(path[strings.LastIndexByte(path, '.')+1:], "kube-") {
	case "etcd", "containerd", "apiserver", "audit", "controller-manager", "scheduler", "kubelet", "proxy":
		return true
	}
	return false
}
