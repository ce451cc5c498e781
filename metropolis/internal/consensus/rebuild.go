package consensus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/curator"
	"metropolis.local/metropolis/internal/storage"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// revisionsPerEpoch spaces the revisions at which epochs begin. An epoch is a second, in which no
// etcd writes as much. So no revision is used twice, even by two rebuilds from the same data, and
// whoever watches from an earlier one is made to list again.
const revisionsPerEpoch = 1_000_000

// Rebuild writes to output the data of a cluster whose only member is the order's node. The source
// is a snapshot, or else a copy of a member's data, which it uses up.
//
// etcd meets damaged data by ending its process, so this needs one of its own.
func Rebuild(ctx context.Context, source, output string, order *storedv1.RebuildOrder, log *zap.Logger) (rebuilt *storedv1.Rebuilt, err error) {
	self := order.GetNode().GetId()
	if !order.GetFromSnapshot() {
		if source, err = replay(ctx, source, self, log); err != nil {
			return nil, err
		}
	}
	snapshots := snapshot.NewV3(log)
	found, err := snapshots.Status(source)
	if err != nil {
		return nil, fmt.Errorf("check the database: %w", err)
	}
	err = snapshots.Restore(snapshot.RestoreConfig{
		SnapshotPath:   source,
		SkipHashCheck:  !order.GetFromSnapshot(),
		OutputDataDir:  output,
		Name:           self,
		PeerURLs:       []string{curator.PeerURL(self)},
		InitialCluster: self + "=" + curator.PeerURL(self),
		// It gives the cluster and the seat IDs that no earlier one had.
		InitialClusterToken: rand.Text(),
		RevisionBump:        uint64(max(int64(order.GetLeastEpoch())*revisionsPerEpoch-found.Revision, revisionsPerEpoch)),
		MarkCompacted:       true,
	})
	if err != nil {
		return nil, fmt.Errorf("restore the database: %w", err)
	}
	err = withEtcd(ctx, offline(output, self, log), func(client *clientv3.Client, memberID uint64) (err error) {
		// They were about the old members, and would refuse every write.
		if _, err := client.AlarmDisarm(ctx, &clientv3.AlarmMember{}); err != nil {
			return fmt.Errorf("clear etcd's alarms: %w", err)
		}
		rebuilt, err = curator.Refound(ctx, client, order, memberID)
		return err
	})
	return rebuilt, err
}

// offline configures an etcd that listens nowhere, and has no certificate to show its peers.
func offline(dir, nodeID string, log *zap.Logger) *embed.Config {
	config := embed.NewConfig()
	config.Name, config.Dir, config.QuotaBackendBytes = nodeID, dir, -1
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(log)
	config.ListenPeerUrls, config.ListenClientUrls = nil, nil
	config.AdvertiseClientUrls = []url.URL{{Scheme: "unix", Path: runDir + "/client.sock"}}
	config.TickMs, config.ElectionMs = 20, 200 // It has only its own vote to wait for.
	return config
}

// withEtcd runs etcd in this process for as long as use does.
func withEtcd(ctx context.Context, config *embed.Config, use func(client *clientv3.Client, memberID uint64) error) error {
	etcd, err := embed.StartEtcd(config)
	if err != nil {
		return fmt.Errorf("start etcd: %w", err)
	}
	defer etcd.Close()
	select {
	case <-etcd.Server.ReadyNotify():
	case <-etcd.Server.StopNotify():
		return errors.New("etcd stopped as it started: this member had been removed")
	case <-ctx.Done():
		return ctx.Err()
	}
	client := v3client.New(etcd.Server)
	defer func() { _ = client.Close() }()
	return use(client, uint64(etcd.Server.MemberID()))
}

// Data returns the directory of this node's etcd, unless that has been found damaged. It needs no
// membership file, which may be damaged too.
func Data() (string, error) {
	seats, _ := os.ReadDir(dataRoot) // With none, there is no data.
	for _, seat := range seats {
		dir := filepath.Join(dataRoot, seat.Name())
		if _, err := os.Stat(filepath.Join(dir, condemnedMark)); err == nil {
			return "", errors.New("this node's data of etcd is damaged")
		}
		if hasLog(dir) {
			return dir, nil
		}
	}
	return "", errors.New("this node holds no data of etcd")
}

// Adopt makes what Rebuild wrote to dir the data of this node's only seat. It can be repeated.
func Adopt(ctx context.Context, dir string, membership *storedv1.Membership) error {
	seat := dataDir(membership.GetMemberId())
	if _, err := os.Stat(seat); errors.Is(err, fs.ErrNotExist) {
		if err := errors.Join(os.MkdirAll(dataRoot, 0o700), os.Rename(dir, seat)); err != nil {
			return err
		}
	}
	if err := errors.Join(storage.Erase(foundingFile), storage.Save(membershipFile, membership)); err != nil {
		return err
	}
	return eraseData(ctx, membership.GetMemberId())
}
