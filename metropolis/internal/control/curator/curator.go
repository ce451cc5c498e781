// Package curator keeps the cluster's records in etcd, and serves them to nodes and operators.
//
//	operator ─ Management ─┐                ┌─ WatchNode, WatchBackends, ... ─► nodes
//	stranger ─ Enrolment ──┼─► etcd ─► cache┤
//	node ──── UpdateStatus ┘     ▲          └─► leader: etcd membership, rollouts, updates
//	                             └──────── fenced writes ──┘
//
// A curator runs beside each voting member of etcd, and any of them answers any call. Before it
// does, it brings its cache up to the latest write, so no caller sees the past. One elected leader
// does the work that must be serial. Reads, heartbeats, certificates and etcd's upkeep need no leader
// and no write.
package curator

import (
	"context"
	"fmt"
	"net"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/health/grpc_health_v1"

	"metropolis.local/metropolis/internal/control/snapshots"
	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/bundle"
	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/pki"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// Curator is the curator of one node.
type Curator struct {
	NodeID string
	// Etcd is a client of this node's own member.
	Etcd *clientv3.Client
	// Listen is the address to serve on. Other curators are sought on ports.Curator.
	Listen string
	// Levers, if not nil, make the curator look after its member's database and etcd's alarms.
	Levers *Levers
	// Snapshots is where scheduled backups go. With no directory, none is taken.
	Snapshots snapshots.Store
	// Bundles is where this node keeps the bundle of an update.
	Bundles bundle.Store
}

// server is one run of a curator.
type server struct {
	pb.UnimplementedCuratorServer
	pb.UnimplementedEnrolmentServer
	pb.UnimplementedManagementServer

	nodeID        string
	etcd          *clientv3.Client
	store         *store
	heartbeats    *heartbeats
	upkeep        upkeep
	eventLog      *zap.Logger
	storingEvent  chan struct{} // held while an event is stored
	clusterPKI    *pki.Cluster
	kubernetesPKI *pki.Kubernetes
	credentials   *identity.Credentials
	bundles       bundle.Store

	snapshots        snapshots.Store
	snapshotRequests snapshots.Requests
}

// Run serves until ctx ends. It is healthy once it takes calls.
func (c *Curator) Run(ctx context.Context) error {
	supervisor.Note(ctx, "waiting for etcd's quorum")
	s, err := c.open(ctx)
	if err != nil {
		return err
	}
	if err := supervisor.Start(ctx, "cache", s.store.follow).Ready(ctx); err != nil {
		return err
	}
	supervisor.Note(ctx, "")
	metrics.Offer(ctx, s.measure)

	api := supervisor.Start(ctx, "api", func(ctx context.Context) error { return s.serve(ctx, c.Listen) })
	supervisor.Start(ctx, "heartbeats", s.gatherHeartbeats)
	supervisor.Start(ctx, "snapshots", supervisor.While(&s.store.revision, s.snapshotPlan, s.keepSnapshots))
	supervisor.Start(ctx, "handover", supervisor.While(&s.store.backends, s.when(false), s.handOver))
	supervisor.Start(ctx, "leader", supervisor.While(&s.store.backends, s.when(true), s.lead))
	if err := api.Ready(ctx); err != nil {
		return err
	}
	if c.Levers != nil {
		supervisor.Start(ctx, "upkeep", supervisor.While(&s.store.backends, s.when(true), s.keepUp(c.Levers)))
	}
	return supervisor.Wait(ctx)
}

func (c *Curator) newServer(ctx context.Context) *server {
	s := &server{nodeID: c.NodeID, etcd: c.Etcd, store: newStore(c.Etcd), heartbeats: newHeartbeats(), snapshots: c.Snapshots}
	s.bundles, s.snapshotRequests = c.Bundles, make(snapshots.Requests)
	if c.Levers != nil {
		s.upkeep.maxQuota = c.Levers.MaxQuota
	}
	s.eventLog, s.storingEvent = supervisor.Log(ctx), make(chan struct{}, 1)
	return s
}

func (c *Curator) open(ctx context.Context) (*server, error) {
	s := c.newServer(ctx)
	var err error
	if s.clusterPKI, err = loadPKI(ctx, c.Etcd); err != nil {
		return nil, err
	}
	if s.kubernetesPKI, err = pki.EnsureKubernetes(ctx, c.Etcd); err != nil {
		return nil, err
	}
	if s.credentials, err = s.clusterPKI.NewCurator(c.NodeID); err != nil {
		return nil, fmt.Errorf("certify this curator: %w", err)
	}
	return s, nil
}

func (s *server) serve(ctx context.Context, address string) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	options := append(s.recorder().Options(), access.EndRevoked(&s.store.admitted), countCalls(ctx), holdChanges(storage.EtcdMayRevert))
	api := rpc.NewServer(s.credentials, s.authorize, supervisor.Log(ctx), options...)
	pb.RegisterCuratorServer(api, s)
	pb.RegisterEnrolmentServer(api, s)
	pb.RegisterManagementServer(api, s)
	grpc_health_v1.RegisterHealthServer(api, readiness{store: s.store})
	supervisor.Healthy(ctx)
	return rpc.Serve(ctx, api, listener)
}

// when is a key for supervisor.While. It holds while this curator is one that should be used, or
// while it is not.
func (s *server) when(inUse bool) func(*pb.Backends) (struct{}, bool) {
	return func(backends *pb.Backends) (struct{}, bool) {
		return struct{}{}, backendOf(backends, s.nodeID).GetCurator() == inUse
	}
}
