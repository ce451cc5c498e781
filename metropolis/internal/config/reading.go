package config

import (
	"context"

	"google.golang.org/protobuf/proto"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// A Part picks the settings that something reads.
type Part func(*pb.ClusterSettings) *pb.ClusterSettings

// A Key is a Part of some settings, in a form that can be compared.
type Key string

// Of returns the part of s.
func (p Part) Of(s *pb.ClusterSettings) Key {
	data, _ := proto.MarshalOptions{Deterministic: true}.Marshal(p(s)) // It came off the wire, so it encodes.
	return Key(data)
}

// Settings returns what k holds, and nothing else.
func (k Key) Settings() (*pb.ClusterSettings, error) {
	s := &pb.ClusterSettings{}
	return s, proto.Unmarshal([]byte(k), s)
}

// Reading returns a service that starts anew whenever its part of the settings changes, and for no other.
// It is given that part alone, so it cannot read what it has not named.
func Reading(settings *event.Value[*pb.ClusterSettings], part Part, run func(context.Context, *pb.ClusterSettings) error) supervisor.Service {
	key := func(s *pb.ClusterSettings) (Key, bool) { return part.Of(s), true }
	return supervisor.While(settings, key, func(ctx context.Context, k Key) error {
		s, err := k.Settings()
		if err != nil {
			return err
		}
		return run(ctx, s)
	})
}
