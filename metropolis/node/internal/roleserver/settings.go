package roleserver

import (
	"context"

	"google.golang.org/protobuf/proto"

	"metropolis.local/pkg/event"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// A role starts anew only for the settings that all of it is built on. Its services follow the rest by
// themselves. These two say which settings that is in all, and so when a role must prove itself again.

func readByController(all *pb.ClusterSettings) *pb.ClusterSettings {
	s := readByKubernetes(all)
	s.Registries, s.Proxy, s.ExtraArgs.Kubelet, s.ExtraArgs.KubeProxy = nil, nil, nil, nil
	s.Builtins.DisableKubeProxy = false
	return s
}

func readByWorker(all *pb.ClusterSettings) *pb.ClusterSettings {
	s := readByKubernetes(all)
	s.Api, s.LoadBalancer, s.ExtraArgs.Apiserver, s.ExtraArgs.ControllerManager, s.ExtraArgs.Scheduler = nil, nil, nil, nil, nil
	s.KubernetesMinor = ""
	return s
}

func readByKubernetes(all *pb.ClusterSettings) *pb.ClusterSettings {
	s := &pb.ClusterSettings{Builtins: &pb.ClusterSettings_Builtins{}, ExtraArgs: &pb.ClusterSettings_ExtraArgs{}}
	proto.Merge(s, all)
	s.Certificates, s.Etcd, s.Snapshots, s.Updates = nil, nil, nil, nil
	return s
}

func readByNone(*pb.ClusterSettings) *pb.ClusterSettings { return nil }

// followSettings returns the settings as they change, until ctx ends or the role's key does. A node that
// loses a role is served other settings with that, which its services must not start on.
func followSettings(ctx context.Context, assignment *event.Value[*storedv1.Assignment], holds func(*storedv1.Assignment) bool) *event.Value[*pb.ClusterSettings] {
	settings := new(event.Value[*pb.ClusterSettings])
	settings.Set(assignment.Get().GetWatched().GetSettings())
	go func() {
		for a := range assignment.Watch(ctx) {
			if now := a.GetWatched().GetSettings(); holds(a) && !proto.Equal(now, settings.Get()) {
				settings.Set(now)
			}
		}
	}()
	return settings
}
