package curator

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	leaseSeconds  = 5
	resignTimeout = time.Second
)

// lead is the service that stands for election, and does the leader's work for one term.
//
// A leader that is frozen or cut off does not know that its term has ended, so holding the key is
// not what makes a write safe. Each write compares the key inside its transaction.
func (s *server) lead(ctx context.Context, _ struct{}) error {
	lease, err := s.etcd.Grant(ctx, leaseSeconds)
	if err != nil {
		return fmt.Errorf("take a lease: %w", err)
	}
	defer s.resign(ctx, lease.ID)
	renewals, err := s.etcd.KeepAlive(ctx, lease.ID)
	if err != nil {
		return fmt.Errorf("keep the lease: %w", err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for range renewals { // Only their end is news.
		}
		cancel(errors.New("the lease ran out"))
	}()

	supervisor.Healthy(ctx)
	supervisor.Note(ctx, "following")
	term, err := campaign(ctx, s.etcd, s.nodeID, lease.ID)
	if err == nil {
		supervisor.Note(ctx, "leading")
		supervisor.Log(ctx).Info("elected")
		work := supervisor.Start(ctx, "membership", (&membership{server: s, term: term}).converge)
		defer work.Stop()
		supervisor.Start(ctx, "recall", s.recall)
		supervisor.Start(ctx, "inquiry", s.inquire)
		supervisor.Start(ctx, "chronicle", s.chronicle)
		supervisor.Start(ctx, "rollout", s.rollOut(term))
		supervisor.Start(ctx, "update", (&updater{server: s, term: term}).run)
		s.recordEvent(ctx, &pb.Event{Kind: pb.EventKind_EVENT_KIND_ELECTION, NodeId: s.nodeID, Message: "its curator is the leader"})
		<-ctx.Done()
	}
	return errors.Join(err, context.Cause(ctx))
}

// campaign waits until leaderKey is the caller's, and returns a comparison that holds while it is.
func campaign(ctx context.Context, etcd *clientv3.Client, nodeID string, lease clientv3.LeaseID) (clientv3.Cmp, error) {
	createdAt := func(revision int64) clientv3.Cmp {
		return clientv3.Compare(clientv3.CreateRevision(leaderKey), "=", revision)
	}
	for {
		result, err := etcd.Txn(ctx).If(createdAt(0)).Then(clientv3.OpPut(leaderKey, nodeID, clientv3.WithLease(lease))).Commit()
		if err != nil {
			return clientv3.Cmp{}, fmt.Errorf("stand for election: %w", err)
		}
		if result.Succeeded {
			return createdAt(result.Header.Revision), nil
		}
		// However the watch ends, the next transaction finds out whether the key has gone.
		watching, stop := context.WithCancel(ctx)
		<-etcd.Watch(watching, leaderKey, clientv3.WithRev(result.Header.Revision+1))
		stop()
	}
}

// resign lets another curator lead at once. If it fails, the lease runs out by itself.
func (s *server) resign(ctx context.Context, lease clientv3.LeaseID) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), resignTimeout)
	defer cancel()
	_, _ = s.etcd.Revoke(ctx, lease)
}

// leaderID returns the leader's node ID, which is empty during an election.
func (s *server) leaderID(ctx context.Context) (string, error) {
	got, err := s.etcd.Get(ctx, leaderKey)
	if err != nil || len(got.Kvs) == 0 {
		return "", err
	}
	return string(got.Kvs[0].Value), nil
}
