package store

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// What to tell an operator while etcd refuses writes.
const (
	AdviceFull    = "etcd has reached its quota, and takes no more writes: run `metroctl cluster repair`"
	AdviceCorrupt = "etcd's members hold different data, so it takes no writes: see `metroctl cluster repair`"
)

// EtcdError tells a caller what an error of etcd means for it. After Unavailable, a write may or
// may not have been stored.
func EtcdError(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrNoSpace):
		return status.Error(codes.ResourceExhausted, AdviceFull)
	case errors.Is(err, rpctypes.ErrCorrupt):
		return status.Error(codes.FailedPrecondition, AdviceCorrupt)
	case errors.Is(err, context.DeadlineExceeded):
		return status.Error(codes.Unavailable, "etcd does not answer: it may have no quorum")
	default:
		return status.Errorf(codes.Unavailable, "etcd is unavailable: %v", err)
	}
}
