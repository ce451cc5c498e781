package machine

import (
	"strings"
	"testing"

	"go.uber.org/zap/zapcore"

	"metropolis.local/pkg/logtree"
)

func TestShow(t *testing.T) {
	var console strings.Builder
	show(&console, logtree.Entry{Path: "roleserver.worker.kubelet", Level: zapcore.ErrorLevel, Message: "trouble"})
	show(&console, logtree.Entry{Path: "curatorproxy", Level: zapcore.InfoLevel, Message: "one\n\x1b[2Jline"})
	want := "00:00:00.000 INFO  curatorproxy: one  [2Jline\n"
	if console.String() != want {
		t.Errorf("got %q, want %q", console.String(), want)
	}
}
