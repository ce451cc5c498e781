package cli

import (
	"errors"
	"io"
	"os"
)

const uploadChunkBytes = 128 << 10

// upload gives the rest of f to send in pieces, of which the last is empty, and shows progress. It
// returns only its own errors: if send fails, the stream's answer says why.
func (e *environment) upload(f *os.File, doing string, send func([]byte) error) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	defer e.clearProgress()
	for sent := 0; ; {
		chunk := make([]byte, uploadChunkBytes)
		n, err := f.Read(chunk)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if send(chunk[:n]) != nil || n == 0 {
			return nil
		}
		sent += n
		e.progressf("%s: %d of %d MiB", doing, sent>>20, info.Size()>>20)
	}
}
