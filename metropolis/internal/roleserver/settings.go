package roleserver

import (
	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// concern is the part of the settings that one role reads, encoded so that it can be a key.
type concern string

func concernOf(a *storedv1.Assignment, drop func(*pb.ClusterSettings)) concern {
	s := &pb.ClusterSettings{Builtins: &pb.ClusterSettings_Builtins{}, ExtraArgs: &pb.ClusterSettings_ExtraArgs{}, Api: &pb.ClusterSettings_API{}}
	proto.Merge(s, a.GetWatched().GetSettings())
	s.Certificates, s.Etcd, s.Snapshots, s.Updates = nil, nil, nil, nil
	drop(s)
	data, _ := proto.MarshalOptions{Deterministic: true}.Marshal(s) // It came off the wire, so it encodes.
	return concern(data)
}

func controllerConcern(a *storedv1.Assignment) concern {
	return concernOf(a, func(s *pb.ClusterSettings) {
		s.Registries, s.Proxy, s.ExtraArgs.Kubelet, s.ExtraArgs.KubeProxy = nil, nil, nil, nil
		s.Builtins.DisableKubeProxy = false
	})
}

func workerConcern(a *storedv1.Assignment) concern {
	return concernOf(a, func(s *pb.ClusterSettings) {
		s.Api.Names, s.ExtraArgs.Apiserver, s.ExtraArgs.ControllerManager, s.ExtraArgs.Scheduler = nil, nil, nil, nil
		s.KubernetesMinor = ""
	})
}

func (c concern) settings() (*pb.ClusterSettings, error) {
	s := &pb.ClusterSettings{}
	return s, proto.Unmarshal([]byte(c), s)
}
