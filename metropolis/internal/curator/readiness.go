package curator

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

// epochHeader comes with each health check, so that clients can pass over the curators of an earlier epoch.
const epochHeader = "metropolis-epoch"

const (
	// restHeader comes with it too, and says for how long a node may rely on the answer. That grows
	// with the cluster, so that checks do not take up the curators.
	restHeader  = "metropolis-rest"
	restPerNode = 500 * time.Microsecond
	// maxRest still lets a node leave a frozen curator before its heartbeats time out.
	maxRest = 2 * time.Second
)

// readinessAge is how old a proof of the quorum may be. Every node keeps asking for one.
const readinessAge = 50 * time.Millisecond

// readiness is gRPC's health service. A curator serves only if it is in touch with a quorum.
type readiness struct {
	grpc_health_v1.UnimplementedHealthServer
	store *store
}

func (r readiness) Check(ctx context.Context, _ *grpc_health_v1.HealthCheckRequest) (*grpc_health_v1.HealthCheckResponse, error) {
	serving := grpc_health_v1.HealthCheckResponse_SERVING
	if r.store.syncTo(ctx, time.Now().Add(-readinessAge)) != nil {
		serving = grpc_health_v1.HealthCheckResponse_NOT_SERVING
	}
	epoch := read(r.store, (*records).position).GetEpoch()
	rest := restPerNode * time.Duration(read(r.store, func(r *records) int { return len(r.nodes) }))
	header := metadata.Pairs(epochHeader, strconv.FormatUint(epoch, 10), restHeader, rest.String())
	return &grpc_health_v1.HealthCheckResponse{Status: serving}, grpc.SetHeader(ctx, header)
}

// NewCheck returns a node's check of whether one curator serves. It is not for concurrent use.
func NewCheck(conn grpc.ClientConnInterface) func(context.Context) error {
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
