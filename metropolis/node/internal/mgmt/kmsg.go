package mgmt

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/pkg/logtree"
	pb "metropolis.local/proto/metropolis/v1"
)

// maxKernelRecord is room for any record of /dev/kmsg, which refuses a read
// that is too short for the next one.
const maxKernelRecord = 16 << 10

func (d *debug) GetKernelLog(req *pb.GetKernelLogRequest, stream pb.NodeDebug_GetKernelLogServer) error {
	ctx := stream.Context()
	kmsg, err := os.OpenFile(d.kernel.log, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return status.Errorf(codes.FailedPrecondition, "this node cannot read the kernel's log: %v", err)
	}
	defer interruptible(ctx, kmsg)()

	buffer := make([]byte, maxKernelRecord)
	for {
		n, err := readRecord(kmsg, buffer, req.GetFollow())
		var lines []string
		switch {
		case ctx.Err() != nil:
			return status.FromContextError(ctx.Err()).Err()
		case errors.Is(err, unix.EPIPE):
			lines = []string{"(the kernel overwrote some lines before they were read)"}
		case errors.Is(err, unix.EAGAIN), err == nil && n == 0:
			return nil
		case err != nil:
			return fmt.Errorf("reading the kernel's log: %w", err)
		default:
			lines = kernelLines(string(buffer[:n]))
		}
		for _, line := range lines {
			if err := stream.Send(&pb.GetKernelLogResponse{Line: line}); err != nil {
				return err
			}
		}
	}
}

// readRecord is kmsg.Read, except that it returns EAGAIN unless told to wait.
func readRecord(kmsg *os.File, buffer []byte, wait bool) (n int, err error) {
	raw, err := kmsg.SyscallConn()
	if err != nil {
		return 0, err
	}
	waitErr := raw.Read(func(fd uintptr) bool {
		n, err = unix.Read(int(fd), buffer)
		return !wait || !errors.Is(err, unix.EAGAIN)
	})
	if waitErr != nil {
		return 0, waitErr
	}
	return n, err
}

// kernelLines turns "priority,sequence,microseconds,flags;message" into the
// lines that dmesg shows, without the indented attributes that may follow.
func kernelLines(records string) []string {
	var lines []string
	for record := range strings.Lines(records) {
		header, message, _ := strings.Cut(strings.TrimSuffix(record, "\n"), ";")
		fields := strings.Split(header, ",")
		if strings.HasPrefix(header, " ") || len(fields) < 3 {
			continue
		}
		if micros, err := strconv.ParseUint(fields[2], 10, 64); err == nil {
			message = fmt.Sprintf("[%5d.%06d] %s", micros/1e6, micros%1e6, message)
		}
		lines = append(lines, logtree.Line(message))
	}
	return lines
}

// interruptible makes reads of f fail once ctx ends, and returns the function that closes f.
func interruptible(ctx context.Context, f *os.File) func() {
	stop := context.AfterFunc(ctx, func() { _ = f.SetReadDeadline(time.Now()) })
	return func() {
		stop()
		_ = f.Close() // it was only read
	}
}
