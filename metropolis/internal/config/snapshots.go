package config

import (
	"strconv"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	minSnapshotInterval = 10 * time.Second
	maxSnapshotInterval = 720 * time.Hour
	maxSnapshots        = 1000
)

func checkSnapshots(s *pb.ClusterSettings_Snapshots) error {
	if s.GetKeep() == 0 {
		return nil
	}
	if err := checkBetween(int(s.GetKeep()), 0, maxSnapshots, strconv.Itoa); err != nil {
		return at("snapshots.keep", err)
	}
	return at("snapshots.interval", checkBetween(s.GetInterval().AsDuration(), minSnapshotInterval, maxSnapshotInterval, formatDuration))
}
