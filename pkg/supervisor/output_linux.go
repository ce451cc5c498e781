package supervisor

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"
)

const (
	// maxRawLine is well above logtree.MaxLine, so that a long structured line
	// still parses and keeps its severity.
	maxRawLine  = 64 << 10
	quotedLines = 3
)

// output logs what a process writes to a pipe, a line at a time.
type output struct {
	pipe   *os.File
	log    *zap.Logger
	parse  func(string) (zapcore.Level, string)
	paused chan struct{} // closed when the first reader has returned

	// These belong to whichever goroutine is reading the pipe.
	line  []byte
	last  []string
	crash string // the first line of a Go crash, which says more than the last
}

// capture starts to log pipe. The caller must call settle.
func capture(pipe *os.File, log *zap.Logger, parse func(string) (zapcore.Level, string)) *output {
	o := &output{pipe: pipe, log: log, parse: parse, paused: make(chan struct{})}
	go func() {
		defer close(o.paused)
		_, _ = io.Copy(o, pipe) // until the end, or settle's deadline
	}()
	return o
}

// finish logs the rest of what an exited process wrote, and returns its last words.
//
// The end of the pipe may never come, since grandchildren can hold it open, so
// finish reads just what is in it now. Closing it would kill them with SIGPIPE,
// so it is then read in the background for as long as they keep it.
func (o *output) finish() string {
	// A pipe takes deadlines, and has no read error but theirs.
	_ = o.pipe.SetReadDeadline(time.Now())
	<-o.paused
	_ = o.pipe.SetReadDeadline(time.Time{})
	_, _ = io.CopyN(o, o.pipe, buffered(o.pipe))
	o.flush()
	last := cmp.Or(o.crash, strings.Join(o.last, " | "))
	go func() {
		_, _ = io.Copy(o, o.pipe)
		o.flush()
		_ = o.pipe.Close()
	}()
	return last
}

// buffered returns how many bytes can be read from pipe without waiting.
func buffered(pipe *os.File) int64 {
	var n uint32
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetUint32(int(fd), unix.TIOCINQ) })
	}
	return int64(n)
}

func (o *output) Write(data []byte) (int, error) {
	for piece := range bytes.Lines(data) {
		o.line = append(o.line, piece[:min(len(piece), maxRawLine-len(o.line))]...)
		if piece[len(piece)-1] == '\n' {
			o.flush()
		}
	}
	return len(data), nil
}

// flush logs the line gathered so far.
func (o *output) flush() {
	line := string(bytes.TrimRight(o.line, "\r\n"))
	o.line = o.line[:0]
	if line == "" {
		return
	}
	level, message := zapcore.InfoLevel, line
	if o.parse != nil {
		level, message = o.parse(line)
	}
	// Straight to the core: a Logger would exit on the process's Fatal lines.
	_ = o.log.Core().Write(zapcore.Entry{Time: time.Now(), Level: level, Message: message}, nil)

	quote := fmt.Sprintf("%.400s", message)
	o.last = append(o.last[max(0, len(o.last)-quotedLines+1):], quote)
	if strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: ") {
		o.crash = quote
	}
}
