package curator

import (
	"context"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

// epochHeader comes with each health check, so that clients can pass over the curators of an earlier epoch.
const epochHeader = "metropolis-epoch"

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
	return &grpc_health_v1.HealthCheckResponse{Status: serving}, grpc.SetHeader(ctx, metadata.Pairs(epochHeader, strconv.FormatUint(epoch, 10)))
}
