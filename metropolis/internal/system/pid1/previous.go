package pid1

import (
	"bytes"
	"io"
	"os"
	"time"

	"metropolis.local/metropolis/internal/storage"
)

// PreviousOutputFile holds the last output of the node process that crashed
// most recently, and then Init's verdict. It is absent if none has in this boot.
const PreviousOutputFile = storage.RunDir + "/previous-output"

const (
	// outputLimit has room for the stacks of all goroutines, below the cause that precedes them.
	outputLimit = 1 << 20
	// drainTimeout bounds the wait for an output that some orphan still holds open.
	drainTimeout = 10 * time.Second
)

// output passes what one node process writes to the console, and keeps the end of it.
type output struct {
	reader, writer *os.File
	drained        chan struct{}
	kept           tail
}

func newOutput(console io.Writer) (*output, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	o := &output{reader: reader, writer: writer, drained: make(chan struct{}), kept: tail{limit: outputLimit}}
	go func() {
		defer close(o.drained)
		_, _ = io.Copy(io.MultiWriter(&o.kept, console), reader) // a pipe only ends
	}()
	return o, nil
}

// finish returns what was kept, once the process has exited.
func (o *output) finish() []byte {
	_ = o.writer.Close()
	_ = o.reader.SetReadDeadline(time.Now().Add(drainTimeout))
	<-o.drained
	_ = o.reader.Close()
	return o.kept.data
}

// tail keeps the latest whole lines that fit in limit.
type tail struct {
	limit int
	data  []byte
}

func (t *tail) Write(p []byte) (int, error) {
	if t.data = append(t.data, p...); len(t.data) > t.limit {
		_, kept, _ := bytes.Cut(t.data[len(t.data)-t.limit*3/4:], []byte("\n"))
		t.data = bytes.Clone(kept)
	}
	return len(p), nil
}
