package curator

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/rpc"
)

// restPerNode makes the time for which a node may rely on a health check grow with the cluster, so
// that checks do not take up the curators.
const restPerNode = 500 * time.Microsecond

// readinessAge is how old a proof of the quorum may be. Every node keeps asking for one.
const readinessAge = 50 * time.Millisecond

// readiness is gRPC's health service. A curator serves only if it is in touch with a quorum.
type readiness struct {
	grpc_health_v1.UnimplementedHealthServer
	store *store.Store
}

func (r readiness) Check(ctx context.Context, _ *grpc_health_v1.HealthCheckRequest) (*grpc_health_v1.HealthCheckResponse, error) {
	serving := grpc_health_v1.HealthCheckResponse_SERVING
	if r.store.SyncTo(ctx, time.Now().Add(-readinessAge)) != nil {
		serving = grpc_health_v1.HealthCheckResponse_NOT_SERVING
	}
	epoch := store.Read(r.store, (*store.Records).Position).GetEpoch()
	rest := restPerNode * time.Duration(store.Read(r.store, func(r *store.Records) int { return len(r.Nodes) }))
	return &grpc_health_v1.HealthCheckResponse{Status: serving}, grpc.SetHeader(ctx, rpc.CuratorCheckHeader(epoch, rest))
}
