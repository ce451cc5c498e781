package curator

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// etcdError tells a caller what an error of etcd means for it. After Unavailable, a write may or
// may not have been stored.
func etcdError(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrNoSpace):
		return status.Error(codes.ResourceExhausted, adviceFull)
	case errors.Is(err, rpctypes.ErrCorrupt):
		return status.Error(codes.FailedPrecondition, adviceCorrupt)
	case errors.Is(err, context.DeadlineExceeded):
		return status.Error(codes.Unavailable, "etcd does not answer: it may have no quorum")
	default:
		return status.Errorf(codes.Unavailable, "etcd is unavailable: %v", err)
	}
}
