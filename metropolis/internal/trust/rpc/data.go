package rpc

import (
	"io"
	"slices"
)

// DataReader reads first, and then the data of each message that receive returns. It holds one at
// a time, so the sender goes at the reader's pace.
func DataReader[M interface{ GetData() []byte }](first []byte, receive func() (M, error)) io.Reader {
	return &dataReader{rest: first, next: func() ([]byte, error) {
		message, err := receive()
		return message.GetData(), err
	}}
}

type dataReader struct {
	rest []byte
	next func() ([]byte, error)
}

func (r *dataReader) Read(p []byte) (n int, err error) {
	for len(r.rest) == 0 {
		if r.rest, err = r.next(); err != nil {
			return 0, err
		}
	}
	n = copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// maxDataBytes keeps a message well below what a receiver takes.
const maxDataBytes = 128 << 10

// DataWriter is the other end of a DataReader. It sends what is written in pieces, each a copy.
type DataWriter func(data []byte) error

func (send DataWriter) Write(p []byte) (n int, err error) {
	for piece := range slices.Chunk(p, maxDataBytes) {
		if err := send(slices.Clone(piece)); err != nil {
			return n, err
		}
		n += len(piece)
	}
	return n, nil
}
