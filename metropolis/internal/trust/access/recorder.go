package access

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// patience is the most that a call waits for its event, which is then stored behind its back.
	patience     = 500 * time.Millisecond
	storeTimeout = 5 * time.Second
)

// Recorder makes an event of each call by which a user changes something, as permission.proto
// defines that. No call fails for want of its event.
type Recorder struct {
	// Store keeps an event. Its kind is for Store to set.
	Store func(context.Context, *pb.Event) error
	// Log gets each event too, whether or not it can be stored.
	Log *zap.Logger
}

// Options returns what makes a server record its calls.
func (r Recorder) Options() []grpc.ServerOption {
	return []grpc.ServerOption{grpc.ChainUnaryInterceptor(r.unary), grpc.ChainStreamInterceptor(r.stream)}
}

type recordKey struct{}

// RecordNow records the unary call that ctx belongs to, ahead of its return. It is for a handler
// whose next step may take away the means to.
func RecordNow(ctx context.Context) {
	if record, ok := ctx.Value(recordKey{}).(func()); ok {
		record()
	}
}

func (r Recorder) unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if !IsChange(ctx, info.FullMethod) {
		return handle(ctx, request)
	}
	c := call{method: info.FullMethod, request: request}
	var once sync.Once
	response, err := handle(context.WithValue(ctx, recordKey{}, func() { once.Do(func() { r.record(ctx, c, 4*patience) }) }), request)
	if err == nil {
		c.response = response
		once.Do(func() { r.record(ctx, c, patience) })
	}
	return response, err
}

// stream records a call however it ends, since one that is cut short has still had its effect.
func (r Recorder) stream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	if !IsChange(stream.Context(), info.FullMethod) {
		return handle(service, stream)
	}
	seen := &seenStream{ServerStream: stream}
	err := handle(service, seen)
	r.record(stream.Context(), call{method: info.FullMethod, request: seen.first, response: seen.last, ended: status.Code(err)}, patience)
	return err
}

func (r Recorder) record(ctx context.Context, c call, wait time.Duration) {
	if dry, ok := c.request.(interface{ GetDryRun() bool }); ok && dry.GetDryRun() {
		return
	}
	event := &pb.Event{User: rpc.CallerOf(ctx).Name, NodeId: c.nodeID(), Message: c.String()}
	r.Log.Info(event.GetMessage(), zap.String("user", event.GetUser()))
	// The call needs the rest of its caller's time.
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)/2)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
		defer cancel()
		if err := r.Store(ctx, event); err != nil {
			r.Log.Warn("an event is lost", zap.String("event", event.GetMessage()), zap.Error(err))
		}
	}()
	select {
	case <-done:
	case <-time.After(wait):
	}
}

// IsChange reports whether a call is a user's, and may change something.
func IsChange(ctx context.Context, method string) bool {
	if rpc.CallerOf(ctx).Kind != identity.User {
		return false
	}
	options := rpc.OptionsOf(method)
	declared, _ := proto.GetExtension(options, pb.E_Permission).([]pb.Permission)
	return options.GetIdempotencyLevel() != descriptorpb.MethodOptions_NO_SIDE_EFFECTS &&
		(slices.Contains(declared, pb.Permission_PERMISSION_OPERATE) || slices.Contains(declared, pb.Permission_PERMISSION_ADMIN))
}

// seenStream keeps the first request and the last response.
type seenStream struct {
	grpc.ServerStream
	first, last any
}

func (s *seenStream) RecvMsg(m any) error {
	err := s.ServerStream.RecvMsg(m)
	if err == nil && s.first == nil {
		s.first = m
	}
	return err
}

func (s *seenStream) SendMsg(m any) error {
	s.last = m
	return s.ServerStream.SendMsg(m)
}
