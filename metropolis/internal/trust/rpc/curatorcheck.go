package rpc

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

const (
	// HeartbeatInterval is how often a node sends its curator a heartbeat.
	HeartbeatInterval = 2 * time.Second
	// CuratorCheckInterval is how often a node checks the curator that it uses, if there are others.
	CuratorCheckInterval = 500 * time.Millisecond
)

const (
	epochHeader = "metropolis-epoch"
	restHeader  = "metropolis-rest"
	// maxRest still lets a node leave a frozen curator before its heartbeats time out.
	maxRest = 2 * time.Second
)

// CuratorCheckHeader goes with a curator's answer to a health check. By the epoch, clients pass over
// the curators of an earlier one. rest is how long a node may rely on the answer.
func CuratorCheckHeader(epoch uint64, rest time.Duration) metadata.MD {
	return metadata.Pairs(epochHeader, strconv.FormatUint(epoch, 10), restHeader, rest.String())
}

// NewCuratorCheck returns a node's check of whether one curator serves. It is not for concurrent use.
func NewCuratorCheck(conn grpc.ClientConnInterface) func(context.Context) error {
	var restUntil time.Time
	return func(ctx context.Context) error {
		began := time.Now()
		if began.Before(restUntil) {
			return nil
		}
		var header metadata.MD
		health, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{}, grpc.Header(&header))
		if err != nil {
			return err
		}
		if health.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
			return errors.New("it has no quorum")
		}
		rest, _ := time.ParseDuration(strings.Join(header.Get(restHeader), "")) // With none, there is no rest.
		restUntil = began.Add(min(rest, maxRest))
		return nil
	}
}
