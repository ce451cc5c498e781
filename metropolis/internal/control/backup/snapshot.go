package backup

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"hash"
	"io"
)

// CheckSnapshot passes on a snapshot of etcd, and fails at its end unless that is the SHA-256 of the
// rest. A restore makes the same check, when it is too late to take another.
func CheckSnapshot(r io.Reader) io.Reader { return &snapshotReader{r: r, hash: sha256.New()} }

type snapshotReader struct {
	r    io.Reader
	hash hash.Hash
	tail []byte // what was read last, and is not hashed yet
}

func (s *snapshotReader) Read(p []byte) (int, error) {
	n, err := s.r.Read(p)
	s.tail = append(s.tail, p[:n]...)
	if body := len(s.tail) - sha256.Size; body > 0 {
		s.hash.Write(s.tail[:body])
		s.tail = append(s.tail[:0], s.tail[body:]...)
	}
	if errors.Is(err, io.EOF) && !bytes.Equal(s.hash.Sum(nil), s.tail) {
		err = errors.New("etcd's snapshot does not match its own checksum")
	}
	return n, err
}
