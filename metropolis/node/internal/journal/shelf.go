package journal

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap/zapcore"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/logtree"
)

const (
	segmentBytes = 1 << 20
	maxSegments  = 32
	// syncDelay leaves a slow disk time to have a line within 5 s. A crash of the process alone loses none.
	syncDelay = 2 * time.Second
	suffix    = ".jsonl"
)

// A shelf is a directory of segments, each named for its first serial. A segment has a line for each entry,
// and a line that is torn or damaged costs only itself. One goroutine may write, while any read.
type shelf struct {
	dir string

	file *os.File // the last segment, once it has been written to
	size int64
	// torn is set while the segment may end within a line.
	torn    bool
	syncDue *atomic.Bool
}

// line is the stored form of an entry, in JSON.
type line struct {
	Serial  uint64        `json:"serial"`
	Time    time.Time     `json:"time"`
	Path    string        `json:"path"`
	Level   zapcore.Level `json:"level"`
	Message string        `json:"message"`
}

// segments returns their first serials, in order.
func (s *shelf) segments() (firsts []uint64, err error) {
	files, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, file := range files {
		if first, err := strconv.ParseUint(strings.TrimSuffix(file.Name(), suffix), 10, 64); err == nil {
			firsts = append(firsts, first)
		}
	}
	return firsts, err
}

func (s *shelf) path(first uint64) string {
	return filepath.Join(s.dir, fmt.Sprintf("%020d%s", first, suffix))
}

// load returns a segment's entries at and beneath a path, and maybe others. One that was just pruned has none.
func (s *shelf) load(first uint64, path string) (entries []logtree.Entry, err error) {
	data, err := os.ReadFile(s.path(first))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	// To search is many times faster than to decode.
	quoted, _ := json.Marshal(path)
	wanted := append([]byte(`"path":`), quoted[:len(quoted)-1]...)
	for text := range bytes.Lines(data) {
		var l line
		if bytes.Contains(text, wanted) && json.Unmarshal(text, &l) == nil {
			entries = append(entries, logtree.Entry{Serial: l.Serial, Time: l.Time, Path: l.Path, Level: l.Level, Message: l.Message})
		}
	}
	return entries, err
}

// lastSerial returns one that no entry or segment exceeds.
func (s *shelf) lastSerial() (uint64, error) {
	firsts, err := s.segments()
	if len(firsts) == 0 {
		return 0, err
	}
	last := firsts[len(firsts)-1]
	entries, err := s.load(last, "")
	for _, e := range entries {
		last = max(last, e.Serial)
	}
	return last, err
}

func (s *shelf) append(e logtree.Entry) error {
	text, err := json.Marshal(line{Serial: e.Serial, Time: e.Time.UTC(), Path: e.Path, Level: e.Level, Message: e.Message})
	if err != nil {
		return err
	}
	if s.file == nil || s.size >= segmentBytes {
		if err := errors.Join(s.close(), s.open(e.Serial)); err != nil {
			return err
		}
	}
	if s.torn {
		text = append([]byte("\n"), text...)
	}
	n, err := s.file.Write(append(text, '\n'))
	s.size, s.torn = s.size+int64(n), err != nil
	if file, due := s.file, s.syncDue; !due.Swap(true) {
		time.AfterFunc(syncDelay, func() {
			due.Store(false)
			_ = file.Sync() // Either close has synced it, or the next write fails too.
		})
	}
	return err
}

// open goes on with the last segment while that has room, so that a loop of crashes prunes nothing.
func (s *shelf) open(next uint64) error {
	firsts, err := s.segments()
	if err := errors.Join(err, os.MkdirAll(s.dir, 0o700)); err != nil {
		return err
	}
	s.size = 0
	if len(firsts) > 0 {
		last := firsts[len(firsts)-1]
		if info, err := os.Stat(s.path(last)); err == nil && info.Size() < segmentBytes {
			next, s.size, firsts = last, info.Size(), firsts[:len(firsts)-1]
		}
	}
	for _, first := range firsts[:max(0, len(firsts)-maxSegments+1)] {
		if err := os.Remove(s.path(first)); err != nil {
			return err
		}
	}
	if s.file, err = os.OpenFile(s.path(next), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err != nil {
		return err
	}
	s.torn, s.syncDue = s.size > 0, new(atomic.Bool)
	return storage.SyncDir(s.dir)
}

func (s *shelf) close() error {
	file := s.file
	if s.file = nil; file == nil {
		return nil
	}
	return errors.Join(file.Sync(), file.Close())
}
