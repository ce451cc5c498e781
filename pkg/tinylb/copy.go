package tinylb

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
)

// spliceBytes is how much a busy stream moves with splice(2) before it must prove busy again.
const spliceBytes = 16 << 20

type buffer [64 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// copyStream is io.Copy for connections that mostly wait. That would hold a pipe, which is two more
// descriptors, all the while. This holds nothing until data comes, and a pipe only for bulk.
// The connections must come unwrapped, or it cannot use splice(2).
func copyStream(dst, src net.Conn) error {
	tcp, ok := src.(*net.TCPConn)
	if !ok {
		_, err := io.Copy(dst, src)
		return err
	}
	raw, err := tcp.SyscallConn()
	for err == nil {
		var n int
		if n, err = copyOnce(dst, raw); err == nil && n == len(buffer{}) {
			_, err = io.CopyN(dst, src, spliceBytes)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// copyOnce waits for data, and passes on up to a buffer of it.
func copyOnce(dst io.Writer, src syscall.RawConn) (n int, err error) {
	var b *buffer
	waitErr := src.Read(func(fd uintptr) bool {
		b = buffers.Get().(*buffer)
		if n, err = syscall.Read(int(fd), b[:]); !errors.Is(err, syscall.EAGAIN) {
			return true
		}
		buffers.Put(b)
		return false
	})
	if waitErr != nil {
		return 0, waitErr
	}
	defer buffers.Put(b)
	if n <= 0 {
		return 0, cmp.Or(os.NewSyscallError("read", err), io.EOF)
	}
	return dst.Write(b[:n])
}
