package cli

import (
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/client"
)

const (
	// attemptTimeout frees a command from a peer that freezes in the middle of a call.
	attemptTimeout = 10 * time.Second
	// glanceTimeout bounds a question whose answer a command can do without.
	glanceTimeout = 2 * time.Second
)

func notYetf(format string, args ...any) error {
	return client.NotYet(fmt.Sprintf(format, args...))
}

func isNotYet(err error) bool {
	_, ok := errors.AsType[client.NotYet](err)
	return ok
}

func refused(err error) bool { return status.Code(err) == codes.PermissionDenied }
