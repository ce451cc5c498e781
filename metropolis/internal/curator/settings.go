package curator

import (
	"context"
	"maps"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// wished returns the latest settings that were set.
func (r *records) wished() (generation uint64, settings *pb.ClusterSettings) {
	if rollout := r.cluster.GetRollout(); rollout != nil {
		return rollout.GetGeneration(), rollout.GetSettings()[rollout.GetGeneration()]
	}
	return r.cluster.GetSettingsGeneration(), r.cluster.GetSettings()
}

// served returns the settings that a node should run now.
func (r *records) served(id string) (generation uint64, settings *pb.ClusterSettings) {
	if generation, ok := r.cluster.GetRollout().GetReached()[id]; ok {
		return generation, r.cluster.GetRollout().GetSettings()[generation]
	}
	return r.cluster.GetSettingsGeneration(), r.cluster.GetSettings()
}

func (s *server) UpdateSettings(ctx context.Context, request *pb.UpdateSettingsRequest) (*pb.UpdateSettingsResponse, error) {
	var response pb.UpdateSettingsResponse
	return &response, s.store.edit(ctx, func(r *records, b *batch) error {
		cluster, err := r.withWish(request.GetSettings())
		if err != nil {
			return err
		}
		if cluster != r.cluster {
			b.put(clusterKey, cluster)
		}
		response.SettingsGeneration = max(cluster.GetSettingsGeneration(), cluster.GetRollout().GetGeneration())
		return nil
	})
}

// withWish returns the cluster's record with a rollout of settings, or as it is if they are no news.
func (r *records) withWish(settings *pb.ClusterSettings) (*storedv1.Cluster, error) {
	_, wished := r.wished()
	settings, err := config.RestorePasswords(settings, r.cluster.GetSettings(), wished)
	if err == nil {
		err = config.Validate(settings)
	}
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	// Not against the last wish: the way back from a rollout that has stopped is always open.
	if err := config.CheckChange(r.cluster.GetSettings(), settings); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	if settings.KubernetesMinor = wished.GetKubernetesMinor(); proto.Equal(settings, wished) {
		return r.cluster, nil
	}
	return r.withRollout(settings), nil
}

func (r *records) withRollout(settings *pb.ClusterSettings) *storedv1.Cluster {
	generation, _ := r.wished()
	reached := maps.Clone(r.cluster.GetRollout().GetReached())
	next := &storedv1.Rollout{Generation: generation + 1, Reached: reached, Settings: map[uint64]*pb.ClusterSettings{generation + 1: settings}}
	for _, inUse := range reached {
		next.Settings[inUse] = r.cluster.GetRollout().GetSettings()[inUse]
	}
	cluster := proto.CloneOf(r.cluster)
	cluster.Rollout = next
	return cluster
}

// describeSettings returns the part of GetCluster's response that is about the settings.
func (s *server) describeSettings(r *records) *pb.GetClusterResponse {
	generation, settings := r.wished()
	response := &pb.GetClusterResponse{Settings: config.HidePasswords(settings), SettingsGeneration: generation}
	response.Rollout, _ = r.advanceRollout(s.health)
	return response
}
