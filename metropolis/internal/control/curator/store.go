package curator

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// etcdTimeout is long enough for an election, and short enough that a caller without a quorum is
// told so before its own patience ends.
const etcdTimeout = 5 * time.Second

var errDeposed = errors.New("this curator is no longer the leader")

// store caches the records from one etcd watch, and is the only way to write them.
type store struct {
	etcd *clientv3.Client
	// revision is that of records, and is set once the views agree with them.
	revision event.Value[int64]
	// editing is held during an edit. etcd would order edits anyway, but by making all but one start over.
	editing chan struct{}
	// asking holds etcd's last answer about the revision, except while someone asks again.
	asking chan answer

	mu      sync.RWMutex // guards records and views.nodes
	records *records
	views
}

type answer struct {
	asked    time.Time
	revision int64
}

func newStore(etcd *clientv3.Client) *store {
	s := &store{etcd: etcd, editing: make(chan struct{}, 1), asking: make(chan answer, 1), records: newRecords(), views: newViews()}
	s.asking <- answer{}
	return s
}

// follow is the service that keeps the cache current. If etcd compacts what it has yet to see, it
// fails, and its next run loads afresh. The views then get the difference, so their watchers miss nothing.
func (s *store) follow(ctx context.Context) error {
	loaded, err := s.load(ctx)
	if err != nil {
		return err
	}
	supervisor.Healthy(ctx)
	for changes := range s.etcd.Watch(ctx, recordsPrefix, clientv3.WithPrefix(), clientv3.WithRev(loaded+1)) {
		if err := changes.Err(); err != nil {
			return fmt.Errorf("watch etcd: %w", err)
		}
		if err := s.apply(changes.Events); err != nil {
			return err
		}
	}
	return errors.New("etcd ended the watch")
}

// load replaces the cache, and returns the etcd revision that it read at.
func (s *store) load(ctx context.Context) (int64, error) {
	got, err := s.etcd.Get(ctx, recordsPrefix, clientv3.WithPrefix())
	if err != nil {
		return 0, fmt.Errorf("read the records: %w", err)
	}
	fresh := newRecords()
	for _, kv := range got.Kvs {
		if err := fresh.apply(kv, false); err != nil {
			return 0, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	touched := slices.AppendSeq(slices.Collect(maps.Keys(s.records.nodes)), maps.Keys(fresh.nodes))
	s.records = fresh
	s.publish(fresh, touched)
	s.publishUsers(fresh)
	s.revision.Set(fresh.changed)
	return got.Header.Revision, nil
}

// apply takes in whole transactions: etcd does not split one between responses.
func (s *store) apply(events []*clientv3.Event) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var touched []string
	usersTouched := false
	for _, e := range events {
		if err := s.records.apply(e.Kv, e.Type == clientv3.EventTypeDelete); err != nil {
			return err
		}
		if kind, id := path.Split(string(e.Kv.Key)); kind == nodeKey || kind == statusKey {
			touched = append(touched, id)
		} else if kind == userKey {
			usersTouched = true
		} else if key := string(e.Kv.Key); key == clusterKey || key == updateKey {
			touched = append(touched, s.outdated(s.records)...)
		}
	}
	s.publish(s.records, touched)
	if usersTouched {
		s.publishUsers(s.records)
	}
	s.revision.Set(s.records.changed)
	return nil
}

// sync returns once the cache holds every write that was acknowledged before the call.
func (s *store) sync(ctx context.Context) error { return s.syncTo(ctx, time.Now()) }

// syncTo is sync for the writes that were acknowledged before a moment.
func (s *store) syncTo(ctx context.Context, moment time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	revision, err := s.revisionAfter(ctx, moment)
	if err != nil {
		return err
	}
	return s.reach(ctx, revision)
}

// revisionAfter returns the records' revision from a read of etcd that began after a moment. All
// who queue behind one read share the next, so a crowd costs etcd no more than one caller does.
func (s *store) revisionAfter(ctx context.Context, moment time.Time) (int64, error) {
	var last answer
	select {
	case last = <-s.asking:
		defer func() { s.asking <- last }()
	case <-ctx.Done():
		return 0, etcdError(ctx.Err())
	}
	if !last.asked.After(moment) {
		asked := time.Now()
		got, err := s.etcd.Get(ctx, changedKey)
		if err != nil {
			return 0, etcdError(err)
		}
		if len(got.Kvs) == 0 {
			return 0, status.Error(codes.DataLoss, "the cluster's records are gone from etcd")
		}
		last = answer{asked, got.Kvs[0].ModRevision}
	}
	return last.revision, nil
}

func (s *store) reach(ctx context.Context, revision int64) error {
	if _, err := s.revision.Await(ctx, func(cached int64) bool { return cached >= revision }); err != nil {
		return status.Error(codes.Unavailable, "this curator has fallen behind etcd")
	}
	return nil
}

// read returns what look makes of the cached records, which it must not keep.
func read[T any](s *store, look func(*records) T) T {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return look(s.records)
}

// node returns the cached record of a node, or nil.
func (s *store) node(id string) *pb.Node {
	return read(s, func(r *records) *pb.Node { return r.nodes[id] })
}

// atEachChange calls round now, and again whenever the records change. If round returns a poll
// other than zero, it is called again after that time at the latest.
func (s *store) atEachChange(ctx context.Context, round func() (poll time.Duration, err error)) error {
	for {
		changed := s.revision.Changed()
		poll, err := round()
		if err != nil {
			return err
		}
		var due <-chan time.Time
		if poll > 0 {
			due = time.After(poll)
		}
		select {
		case <-changed:
		case <-due:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// edit stores what decide adds to the batch, provided that only statuses have changed since the
// records that it saw. Otherwise decide is asked again. A leader passes its term as the fence, and
// gets errDeposed if that has ended.
func (s *store) edit(ctx context.Context, decide func(*records, *batch) error, fence ...clientv3.Cmp) error {
	if err := s.sync(ctx); err != nil {
		return err
	}
	select {
	case s.editing <- struct{}{}:
		defer func() { <-s.editing }()
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
	for {
		var b batch
		var seen int64
		err := read(s, func(r *records) error {
			seen = r.edited
			return decide(r, &b)
		})
		if err != nil || len(b.ops) == 0 {
			return err
		}
		b.touch(editedKey)
		if stored, err := s.commit(ctx, &b, clientv3.Compare(clientv3.ModRevision(editedKey), "=", seen), fence); stored || err != nil {
			return err
		}
		if err := s.sync(ctx); err != nil {
			return err
		}
	}
}

// setStatus stores a node's status, unless the node is gone. It does not hold up edits.
func (s *store) setStatus(ctx context.Context, id string, report *pb.NodeStatus) error {
	var b batch
	b.put(statusKey+id, report)
	_, err := s.commit(ctx, &b, clientv3.Compare(clientv3.CreateRevision(nodeKey+id), ">", 0), nil)
	return err
}

// wake moves the records' revision, so that the leader looks at etcd's members again.
func (s *store) wake(ctx context.Context) error {
	_, err := s.commit(ctx, &batch{}, clientv3.Compare(clientv3.CreateRevision(changedKey), ">", 0), nil)
	return err
}

// commit stores b if condition holds, and then waits until the cache has it.
func (s *store) commit(ctx context.Context, b *batch, condition clientv3.Cmp, fence []clientv3.Cmp) (bool, error) {
	if b.err != nil {
		return false, status.Errorf(codes.InvalidArgument, "encode a record: %v", b.err)
	}
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	b.touch(changedKey)
	result, err := s.etcd.Txn(ctx).If(fence...).Then(clientv3.OpTxn([]clientv3.Cmp{condition}, b.ops, nil)).Commit()
	switch {
	case err != nil:
		return false, etcdError(err)
	case !result.Succeeded:
		return false, errDeposed
	case !result.Responses[0].GetResponseTxn().Succeeded:
		return false, nil
	}
	return true, s.reach(ctx, result.Header.Revision)
}
