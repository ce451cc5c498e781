package consensus

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"
	etcdmembership "go.etcd.io/etcd/server/v3/etcdserver/api/membership"

	"metropolis.local/metropolis/internal/curator"
	"metropolis.local/metropolis/internal/pki"
	"metropolis.local/metropolis/internal/snapshots"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	membershipFile = storage.StateDir + "/membership"
	foundingFile   = storage.StateDir + "/founding"
	dataRoot       = storage.StateDir + "/etcd"
	// clusterToken goes into the IDs of the cluster and its first member. The node's ID, which goes
	// in too, makes them unique.
	clusterToken = "metropolis"
	issueTimeout = 15 * time.Second
)

func dataDir(memberID uint64) string {
	return filepath.Join(dataRoot, strconv.FormatUint(memberID, 16))
}

// Found prepares this node's disk to start a new cluster. It gives founding's node the first seat.
func Found(founding *storedv1.Founding, authorities *pki.Cluster) error {
	node := founding.GetNode()
	peerURL, err := url.Parse(curator.PeerURL(node.GetId()))
	if err != nil {
		return err
	}
	certificate, err := authorities.IssueEtcdPeer(node.GetPublicKey())
	if err != nil {
		return err
	}
	// The first member's ID is not assigned but computed, so it can be known before etcd starts.
	node.Seat = &pb.Seat{MemberId: uint64(etcdmembership.NewMember(node.GetId(), types.URLs{*peerURL}, clusterToken, nil).ID)}
	if err := storage.Save(foundingFile, founding); err != nil {
		return err
	}
	return storage.Save(membershipFile, &storedv1.Membership{
		MemberId:    node.GetSeat().GetMemberId(),
		Certificate: certificate,
		Authority:   authorities.EtcdPeer.Certificate.Raw,
		Founder:     true,
	})
}

// SavedSeat returns the member ID that this node last held, or zero if it cannot tell.
func SavedSeat() uint64 {
	var saved storedv1.Membership
	if storage.Load(membershipFile, &saved) != nil {
		return 0
	}
	return saved.GetMemberId()
}

// takeSeat returns the saved membership, and first makes one if the seat is new.
func (m *Member) takeSeat(ctx context.Context) (*storedv1.Membership, error) {
	saved := &storedv1.Membership{}
	if err := storage.LoadReplaceable(membershipFile, saved, supervisor.Log(ctx)); err != nil || saved.GetMemberId() == m.ID {
		return saved, err
	}
	ctx, cancel := context.WithTimeout(ctx, issueTimeout)
	defer cancel()
	issued, err := m.Curator.IssuePeerCertificate(ctx, &pb.IssuePeerCertificateRequest{})
	if err != nil {
		return nil, fmt.Errorf("%s holds no peer certificate for this seat, and no other member gave one. "+
			"If there is none, use `metroctl cluster recover`: %w", membershipFile, err)
	}
	if err := eraseData(ctx, m.ID); err != nil {
		return nil, err
	}
	saved = &storedv1.Membership{MemberId: m.ID, Certificate: issued.GetCertificate(), Authority: issued.GetAuthority()}
	return saved, storage.Save(membershipFile, saved)
}

// Erase is the service of a node that has no seat. etcd's data holds every secret of the cluster,
// and must not stay on a node that is no longer trusted with them.
func Erase(ctx context.Context) error {
	return errors.Join(eraseData(ctx, 0), DropCopy(), storage.Erase(foundingFile), storage.Erase(membershipFile), storage.RemoveTree(runDir))
}

// EraseAside removes the snapshots, and damaged data that was set aside, for a node that will get no
// other seat.
func EraseAside() error {
	return errors.Join(storage.RemoveTree(asideDir), storage.RemoveTree(snapshots.Dir))
}

// eraseData removes the data of every seat but keep.
func eraseData(ctx context.Context, keep uint64) error {
	seats, err := os.ReadDir(dataRoot)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, seat := range seats {
		if dir := filepath.Join(dataRoot, seat.Name()); dir != dataDir(keep) {
			if err := discard(ctx, dir, asideDir); err != nil {
				return err
			}
		}
	}
	return nil
}
