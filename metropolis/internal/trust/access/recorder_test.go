package access

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestAnEventThatHangsLeavesTheCallItsTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		r := Recorder{Log: zap.NewNop(), Store: func(context.Context, *pb.Event) error {
			<-release
			return nil
		}}
		for timeout, want := range map[time.Duration]time.Duration{2 * time.Second: time.Second, time.Minute: 2 * time.Second} {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			began := time.Now()
			r.record(ctx, call{method: pb.NodeManagement_TryConfig_FullMethodName, request: &pb.TryConfigRequest{}}, 2*time.Second)
			if waited := time.Since(began); waited != want {
				t.Errorf("a call that has %s waited %s for its event, want %s", timeout, waited, want)
			}
			cancel()
		}
	})
}
