package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// LeaseSeconds is how long a leader that has died keeps the others from leading.
	LeaseSeconds  = 5
	resignTimeout = time.Second
)

// ErrDeposed is the result of a leader's write after its term has ended.
var ErrDeposed = errors.New("this curator is no longer the leader")

// A Term is a comparison that holds while one election's winner leads. A leader that is frozen or
// cut off does not know that its term has ended, so each of its writes compares inside the transaction.
type Term = clientv3.Cmp

// Campaign waits until the caller leads.
func (s *Store) Campaign(ctx context.Context, nodeID string, lease clientv3.LeaseID) (Term, error) {
	createdAt := func(revision int64) clientv3.Cmp {
		return clientv3.Compare(clientv3.CreateRevision(leaderKey), "=", revision)
	}
	for {
		result, err := s.etcd.Txn(ctx).If(createdAt(0)).Then(clientv3.OpPut(leaderKey, nodeID, clientv3.WithLease(lease))).Commit()
		if err != nil {
			return Term{}, fmt.Errorf("stand for election: %w", err)
		}
		if result.Succeeded {
			return createdAt(result.Header.Revision), nil
		}
		// However the watch ends, the next transaction finds out whether the key has gone.
		watching, stop := context.WithCancel(ctx)
		<-s.etcd.Watch(watching, leaderKey, clientv3.WithRev(result.Header.Revision+1))
		stop()
	}
}

// Resign lets another curator lead at once. If it fails, the lease runs out by itself.
func (s *Store) Resign(ctx context.Context, lease clientv3.LeaseID) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), resignTimeout)
	defer cancel()
	_, _ = s.etcd.Revoke(ctx, lease)
}

// LeaderID returns the leader's node ID, which is empty during an election.
func (s *Store) LeaderID(ctx context.Context) (string, error) {
	got, err := s.etcd.Get(ctx, leaderKey)
	if err != nil || len(got.Kvs) == 0 {
		return "", err
	}
	return string(got.Kvs[0].Value), nil
}

// CheckTerm is the fence of a leader's work that cannot be part of a transaction.
func (s *Store) CheckTerm(ctx context.Context, term Term) error {
	held, err := s.etcd.Txn(ctx).If(term).Commit()
	if err == nil && !held.Succeeded {
		return ErrDeposed
	}
	return err
}
