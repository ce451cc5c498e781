package health

import (
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// ToProto returns a snapshot as the API shows it.
func ToProto(snapshot []supervisor.Status) (services []*pb.ServiceStatus) {
	for _, s := range snapshot {
		service := &pb.ServiceStatus{
			Path:      s.Path,
			State:     s.State.String(),
			Since:     timestamppb.New(s.Since),
			Restarts:  uint32(s.Restarts),
			LastError: s.LastError,
			Note:      s.Note,
		}
		for _, failed := range s.Failures {
			if !failed.IsZero() {
				service.Failures = append(service.Failures, timestamppb.New(failed))
			}
		}
		services = append(services, service)
	}
	return services
}

// FromProto undoes ToProto.
func FromProto(services []*pb.ServiceStatus) []supervisor.Status {
	snapshot := make([]supervisor.Status, len(services))
	for i, service := range services {
		s := &snapshot[i]
		s.Path, s.State, s.Since = service.GetPath(), supervisor.ParseState(service.GetState()), service.GetSince().AsTime()
		s.Restarts, s.LastError, s.Note = int(service.GetRestarts()), service.GetLastError(), service.GetNote()
		for _, failed := range service.GetFailures() {
			s.Failures = [4]time.Time(append(s.Failures[1:], failed.AsTime()))
		}
	}
	return snapshot
}
