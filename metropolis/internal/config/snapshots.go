package config

import (
	"fmt"
	"strconv"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	minSnapshotInterval = 10 * time.Second
	maxSnapshotInterval = 720 * time.Hour
	maxSnapshots        = 1000
)

func snapshotsShape(s *pb.ClusterSettings_Snapshots) mapping {
	return mapping{
		"interval": setting{scalar(func(v string) error {
			interval, err := parseDuration(v)
			s.Interval = durationpb.New(interval)
			return err
		}), "How often each member takes a [snapshot](../backup.md#fetch-a-snapshot), " +
			between(minSnapshotInterval, maxSnapshotInterval, formatDuration) + "."},
		"keep": setting{scalar(func(v string) error {
			keep, err := strconv.ParseUint(v, 10, 32)
			if err != nil {
				return fmt.Errorf("%s is not a number of snapshots, from 0 to %d", quote(v), maxSnapshots)
			}
			s.Keep = uint32(keep)
			return nil
		}), fmt.Sprintf("How many each member keeps, if it has room, up to %d. With `0` it takes none, and erases those it has.", maxSnapshots)},
	}
}

func checkSnapshots(s *pb.ClusterSettings_Snapshots) error {
	if s.GetKeep() == 0 {
		return nil
	}
	if err := checkBetween(int(s.GetKeep()), 0, maxSnapshots, strconv.Itoa); err != nil {
		return at("snapshots.keep", err)
	}
	return at("snapshots.interval", checkBetween(s.GetInterval().AsDuration(), minSnapshotInterval, maxSnapshotInterval, formatDuration))
}
