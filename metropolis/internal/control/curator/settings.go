package curator

import (
	"context"
	"maps"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/trust/rpc"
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
	return &response, s.store.edit(ctx, func(r *records, b *batch) (err error) {
		response.SettingsGeneration, err = r.replaceSettings(b, request.GetSettings(), request.ExpectedGeneration, rpc.CallerOf(ctx).Name)
		return err
	})
}

// replaceSettings starts a rollout of settings, keeps those that they replace, and returns their generation.
func (r *records) replaceSettings(b *batch, settings *pb.ClusterSettings, expected *uint64, user string) (uint64, error) {
	generation, _ := r.wished()
	cluster, err := r.withWish(settings)
	// To change nothing is never a conflict, so a call whose reply was lost can be repeated.
	if err != nil || cluster == r.cluster {
		return generation, err
	}
	if expected != nil && *expected != generation {
		return 0, status.Error(codes.FailedPrecondition, "other settings have been set since these were read: read them again, and repeat your change")
	}
	r.keepInHistory(b, user)
	b.put(clusterKey, cluster)
	return cluster.GetRollout().GetGeneration(), nil
}

// withWish returns the cluster's record with a rollout of settings, or as it is if they are no news.
func (r *records) withWish(settings *pb.ClusterSettings) (*storedv1.Cluster, error) {
	_, wished := r.wished()
	var known []*pb.ClusterSettings
	for _, past := range r.history() {
		known = append(known, past.GetSettings())
	}
	settings, err := config.RestorePasswords(settings, append(known, r.cluster.GetSettings(), wished)...)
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
	if err := r.checkQuota(settings); err != nil {
		return nil, err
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
