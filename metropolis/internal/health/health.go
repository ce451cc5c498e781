// Package health takes a supervisor's tree to the API, and to the verdict that clients reach too.
package health

import (
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/metropolis/client/verdict"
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

// Judge takes a snapshot, and the time by the same clock.
func Judge(snapshot []supervisor.Status, now time.Time) verdict.Verdict {
	services := make([]verdict.Service, len(snapshot))
	for i, s := range snapshot {
		services[i] = verdict.Service{
			Path: s.Path, State: verdict.State(s.State.String()), Since: s.Since, Restarts: s.Restarts,
			LastError: s.LastError, Note: s.Note, WaitingFor: s.WaitingFor, Failures: s.Failures,
		}
	}
	return verdict.Judge(services, now)
}
