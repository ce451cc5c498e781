package rpc

import "io"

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
