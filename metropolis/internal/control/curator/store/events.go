package store

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "metropolis.local/proto/metropolis/v1"
)

// Each kind of event has a ring of keys in etcd, so there is never anything to delete. They lie
// outside the records, so an event wakes no cache and holds up no edit.
const (
	eventsPrefix     = "/curator/events/"       // KIND/SLOT: pb.Event
	eventCountPrefix = "/curator/event-counts/" // KIND: its version counts the events

	// EventsPerKind is how many are kept.
	EventsPerKind = 1000
	// MaxEventMessage is where a message is cut, in bytes.
	MaxEventMessage = 512
	// EventTimeout is how long a failing etcd can hold up whoever records an event.
	EventTimeout = 2 * time.Second
)

// RecordEvent stores an event if etcd takes it promptly. Its time and its node's name are filled in.
func (s *Store) RecordEvent(ctx context.Context, event *pb.Event) {
	ctx, cancel := context.WithTimeout(ctx, EventTimeout)
	defer cancel()
	if err := s.StoreEvent(ctx, event); err != nil {
		s.log.Warn("an event is lost", zap.String("event", event.GetMessage()), zap.Error(err))
	}
}

// StoreEvent is RecordEvent for a caller that needs to know whether etcd took the event.
func (s *Store) StoreEvent(ctx context.Context, event *pb.Event) error {
	event = proto.CloneOf(event)
	event.Time = timestamppb.Now()
	event.NodeName = Read(s, func(r *Records) string {
		if node := r.Nodes[event.GetNodeId()]; node != nil {
			return node.GetName()
		}
		return r.Tombstones[event.GetNodeId()].GetName()
	})
	if text := event.GetMessage(); len(text) > MaxEventMessage {
		event.Message = strings.ToValidUTF8(text[:MaxEventMessage-len("...")], "") + "..."
	}
	data, err := proto.Marshal(event)
	if err != nil {
		return err
	}

	// etcd would order the writers anyway, but by making all but one start over.
	select {
	case s.storingEvent <- struct{}{}:
		defer func() { <-s.storingEvent }()
	case <-ctx.Done():
		return EtcdError(ctx.Err())
	}
	counter := fmt.Sprintf("%s%d", eventCountPrefix, event.GetKind())
	for {
		got, err := s.etcd.Get(ctx, counter)
		if err != nil {
			return EtcdError(err)
		}
		var count int64
		if len(got.Kvs) > 0 {
			count = got.Kvs[0].Version
		}
		slot := fmt.Sprintf("%s%d", ringOf(event.GetKind()), count%EventsPerKind)
		result, err := s.etcd.Txn(ctx).If(clientv3.Compare(clientv3.Version(counter), "=", count)).
			Then(clientv3.OpPut(counter, ""), clientv3.OpPut(slot, string(data))).Commit()
		if err != nil {
			return EtcdError(err)
		}
		if result.Succeeded {
			return nil
		}
	}
}

func ringOf(kind pb.EventKind) string { return fmt.Sprintf("%s%d/", eventsPrefix, kind) }

// readEvents returns the events under a prefix, oldest first, and the revision that it read at.
func (s *Store) readEvents(ctx context.Context, prefix string) ([]*pb.Event, int64, error) {
	ctx, cancel := context.WithTimeout(ctx, EtcdTimeout)
	defer cancel()
	got, err := s.etcd.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByModRevision, clientv3.SortAscend))
	if err != nil {
		return nil, 0, EtcdError(err)
	}
	events := make([]*pb.Event, len(got.Kvs))
	for i, kv := range got.Kvs {
		if events[i], err = decodeEvent(kv); err != nil {
			return nil, 0, err
		}
	}
	return events, got.Header.Revision, nil
}

func decodeEvent(kv *mvccpb.KeyValue) (*pb.Event, error) {
	var event pb.Event
	if err := proto.Unmarshal(kv.Value, &event); err != nil {
		return nil, status.Errorf(codes.DataLoss, "read %s: %v", kv.Key, err)
	}
	return &event, nil
}

// RecordUpkeep records what the cluster has done for itself.
func (s *Store) RecordUpkeep(ctx context.Context, nodeID, message string) {
	s.RecordEvent(ctx, &pb.Event{Kind: pb.EventKind_EVENT_KIND_UPKEEP, NodeId: nodeID, Message: message})
}

// Events returns the events of every kind, oldest first, and the revision that it read at.
func (s *Store) Events(ctx context.Context) ([]*pb.Event, int64, error) {
	return s.readEvents(ctx, eventsPrefix)
}

// EventsOf returns the events of one kind, oldest first.
func (s *Store) EventsOf(ctx context.Context, kind pb.EventKind) ([]*pb.Event, error) {
	events, _, err := s.readEvents(ctx, ringOf(kind))
	return events, err
}

// FollowEvents calls send with each event after a revision, until that fails or ctx ends.
func (s *Store) FollowEvents(ctx context.Context, revision int64, send func(*pb.Event) error) error {
	// The client's shared stream would stay open for good after a watch that ended before etcd had confirmed it.
	watcher := clientv3.NewWatcher(s.etcd)
	defer func() { _ = watcher.Close() }()
	for changes := range watcher.Watch(clientv3.WithRequireLeader(ctx), eventsPrefix, clientv3.WithPrefix(), clientv3.WithRev(revision+1)) {
		if err := changes.Err(); err != nil {
			return EtcdError(err)
		}
		for _, change := range changes.Events {
			event, err := decodeEvent(change.Kv)
			if err == nil {
				err = send(event)
			}
			if err != nil {
				return err
			}
		}
	}
	return status.Error(codes.Unavailable, "this curator is stopping")
}
