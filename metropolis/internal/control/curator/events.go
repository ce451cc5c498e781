package curator

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

// Each kind of event has a ring of keys in etcd, so there is never anything to delete. They lie
// outside the records, so an event wakes no cache and holds up no edit.
const (
	eventsPrefix     = "/curator/events/"       // KIND/SLOT: pb.Event
	eventCountPrefix = "/curator/event-counts/" // KIND: its version counts the events

	eventsPerKind   = 1000
	maxEventMessage = 512
	// eventTimeout is how long a failing etcd can hold up whoever records an event.
	eventTimeout = 2 * time.Second
)

// recordEvent stores an event if etcd takes it promptly. Its time and its node's name are filled in.
func (s *server) recordEvent(ctx context.Context, event *pb.Event) {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	if err := s.storeEvent(ctx, event); err != nil {
		s.eventLog.Warn("an event is lost", zap.String("event", event.GetMessage()), zap.Error(err))
	}
}

// recorder records users' calls to this curator.
func (s *server) recorder() access.Recorder {
	return access.Recorder{Log: s.eventLog, Store: func(ctx context.Context, event *pb.Event) error {
		event.Kind = pb.EventKind_EVENT_KIND_CHANGE
		return s.storeEvent(ctx, event)
	}}
}

func (s *server) RecordEvent(ctx context.Context, request *pb.RecordEventRequest) (*pb.RecordEventResponse, error) {
	if err := access.CheckName(request.GetUser()); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	return &pb.RecordEventResponse{}, s.storeEvent(ctx, &pb.Event{
		Kind: pb.EventKind_EVENT_KIND_NODE, User: request.GetUser(), NodeId: rpc.CallerOf(ctx).ID, Message: request.GetMessage(),
	})
}

func (s *server) storeEvent(ctx context.Context, event *pb.Event) error {
	event = proto.CloneOf(event)
	event.Time = timestamppb.Now()
	event.NodeName = read(s.store, func(r *records) string {
		if node := r.nodes[event.GetNodeId()]; node != nil {
			return node.GetName()
		}
		return r.tombstones[event.GetNodeId()].GetName()
	})
	if text := event.GetMessage(); len(text) > maxEventMessage {
		event.Message = strings.ToValidUTF8(text[:maxEventMessage-len("...")], "") + "..."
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
		return etcdError(ctx.Err())
	}
	counter := fmt.Sprintf("%s%d", eventCountPrefix, event.GetKind())
	for {
		got, err := s.etcd.Get(ctx, counter)
		if err != nil {
			return etcdError(err)
		}
		var count int64
		if len(got.Kvs) > 0 {
			count = got.Kvs[0].Version
		}
		slot := fmt.Sprintf("%s%d", ringOf(event.GetKind()), count%eventsPerKind)
		result, err := s.etcd.Txn(ctx).If(clientv3.Compare(clientv3.Version(counter), "=", count)).
			Then(clientv3.OpPut(counter, ""), clientv3.OpPut(slot, string(data))).Commit()
		if err != nil {
			return etcdError(err)
		}
		if result.Succeeded {
			return nil
		}
	}
}

func ringOf(kind pb.EventKind) string { return fmt.Sprintf("%s%d/", eventsPrefix, kind) }

// readEvents returns the events under a prefix, oldest first, and the revision that it read at.
func (s *server) readEvents(ctx context.Context, prefix string) ([]*pb.Event, int64, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	got, err := s.etcd.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByModRevision, clientv3.SortAscend))
	if err != nil {
		return nil, 0, etcdError(err)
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

func (s *server) GetEvents(request *pb.GetEventsRequest, stream grpc.ServerStreamingServer[pb.GetEventsResponse]) error {
	events, revision, err := s.readEvents(stream.Context(), eventsPrefix)
	if err != nil {
		return err
	}
	if request.Tail != nil {
		events = events[max(0, len(events)-int(request.GetTail())):]
	}
	for _, event := range events {
		if err := stream.Send(&pb.GetEventsResponse{Event: event}); err != nil {
			return err
		}
	}
	if !request.GetFollow() {
		return nil
	}
	// The client's shared stream would stay open for good after a watch that ended before etcd had confirmed it.
	watcher := clientv3.NewWatcher(s.etcd)
	defer func() { _ = watcher.Close() }()
	for changes := range watcher.Watch(clientv3.WithRequireLeader(stream.Context()), eventsPrefix, clientv3.WithPrefix(), clientv3.WithRev(revision+1)) {
		if err := changes.Err(); err != nil {
			return etcdError(err)
		}
		for _, change := range changes.Events {
			event, err := decodeEvent(change.Kv)
			if err == nil {
				err = stream.Send(&pb.GetEventsResponse{Event: event})
			}
			if err != nil {
				return err
			}
		}
	}
	return status.Error(codes.Unavailable, "this curator is stopping")
}
