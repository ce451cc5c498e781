package curator

import (
	"bytes"
	"context"
	"errors"
	"io"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/metropolis/internal/control/backup"
	"metropolis.local/metropolis/internal/control/snapshots"
	"metropolis.local/metropolis/internal/version"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// stallTimeout is how long a caller may leave a backup unread. Until a snapshot ends, etcd can
// neither reuse pages nor defragment.
const stallTimeout = time.Minute

var errNoRecoveryKey = errors.New("this cluster was made without a recovery key")

func (s *server) TakeBackup(_ *pb.TakeBackupRequest, stream pb.Management_TakeBackupServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	stalled := time.AfterFunc(stallTimeout, cancel)
	defer stalled.Stop()
	described, err := s.writeBackup(ctx, backupSender{stream, stalled})
	switch {
	case err == nil:
		return stream.Send(&pb.TakeBackupResponse{Backup: described})
	case ctx.Err() != nil:
		return status.Errorf(codes.Aborted, "the backup made no progress for %v", stallTimeout)
	case errors.Is(err, errNoRecoveryKey):
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	return etcdError(err)
}

type backupSender struct {
	stream  pb.Management_TakeBackupServer
	stalled *time.Timer
}

func (b backupSender) Write(p []byte) (int, error) {
	if err := b.stream.Send(&pb.TakeBackupResponse{Data: bytes.Clone(p)}); err != nil {
		return 0, err
	}
	b.stalled.Reset(stallTimeout)
	return len(p), nil
}

// WriteBackup writes a backup of an etcd beside which no curator runs.
func WriteBackup(ctx context.Context, etcd *clientv3.Client, w io.Writer) (_ *pb.Backup, err error) {
	s := (&Curator{Etcd: etcd}).newServer(ctx)
	if s.clusterPKI, err = loadPKI(ctx, etcd); err != nil {
		return nil, err
	}
	if _, err := s.store.load(ctx); err != nil {
		return nil, err
	}
	return s.writeBackup(ctx, w)
}

// writeBackup encrypts a snapshot of this member's etcd, which is one transaction's view of it.
func (s *server) writeBackup(ctx context.Context, w io.Writer) (*pb.Backup, error) {
	// A snapshot asks no other member. This read waits until the local one has every acknowledged write.
	got, err := s.etcd.Get(ctx, changedKey)
	if err != nil {
		return nil, err
	}
	cluster := read(s.store, func(r *records) *storedv1.Cluster { return r.cluster })
	recipient, err := backup.ParseRecipient(cluster.GetRecovery().GetRecipient())
	if err != nil {
		return nil, errNoRecoveryKey
	}
	manifest := &storedv1.Manifest{
		ClusterName: cluster.GetSettings().GetName(),
		Authority:   s.clusterPKI.Root.Certificate.Raw,
		Epoch:       cluster.GetEpoch(),
		Revision:    got.Header.Revision,
		Time:        timestamppb.Now(),
		Version:     version.String(),
	}
	s.upkeep.copying.RLock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, s.upkeep.copying.RUnlock) // That ends the snapshot, even if w is stuck.
	taken, err := s.etcd.SnapshotWithVersion(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = taken.Snapshot.Close() }()
	digest := backup.NewDigest()
	if err := backup.Write(io.MultiWriter(w, digest), recipient, manifest, backup.CheckSnapshot(taken.Snapshot)); err != nil {
		return nil, err
	}
	return &pb.Backup{
		ClusterName: manifest.GetClusterName(),
		Epoch:       manifest.GetEpoch(),
		Revision:    manifest.GetRevision(),
		Time:        manifest.GetTime(),
		KeyId:       recipient.KeyID(),
		SizeBytes:   digest.Size(),
		Sha256:      digest.Sum(),
	}, nil
}

// snapshotPlan is what this member's schedule of snapshots depends on.
type snapshotPlan struct {
	interval  time.Duration
	keep      uint32
	recipient string
	epoch     uint64
}

// snapshotPlan is a key for supervisor.While, over the revision of the records.
func (s *server) snapshotPlan(int64) (snapshotPlan, bool) {
	plan := read(s.store, func(r *records) snapshotPlan {
		_, settings := r.served(s.nodeID)
		wish := settings.GetSnapshots()
		return snapshotPlan{wish.GetInterval().AsDuration(), wish.GetKeep(), r.cluster.GetRecovery().GetRecipient(), r.cluster.GetEpoch()}
	})
	return plan, plan.recipient != "" && s.snapshots.Dir != ""
}

func (s *server) keepSnapshots(ctx context.Context, plan snapshotPlan) error {
	recipient, err := backup.ParseRecipient(plan.recipient)
	if err != nil {
		return err
	}
	schedule := &snapshots.Schedule{
		Store:    s.snapshots,
		Interval: plan.interval,
		Keep:     int(plan.keep),
		KeyID:    recipient.KeyID(),
		Epoch:    plan.epoch,
		Take:     s.writeBackup,
		Requests: s.snapshotRequests,
		DatabaseBytes: func(ctx context.Context) (int64, error) {
			member, err := s.raftStatus(ctx)
			if err != nil {
				return 0, err
			}
			return member.DbSize, nil
		},
	}
	return schedule.Run(ctx)
}
