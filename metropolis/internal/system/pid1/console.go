package pid1

import (
	"bytes"
	"os"
	"strings"
	"unicode"
)

// consoleLimit bounds the console when it is a file.
const consoleLimit = 4 << 20

// Printable makes text one line that cannot drive a terminal.
func Printable(text string) string {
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
