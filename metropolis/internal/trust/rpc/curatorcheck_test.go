package rpc

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

// answering is a connection whose health checks all get one answer.
type answering struct {
	grpc.ClientConnInterface
	status grpc_health_v1.HealthCheckResponse_ServingStatus
	rest   string
	asked  int
}

func (a *answering) Invoke(_ context.Context, _ string, _, reply any, options ...grpc.CallOption) error {
	a.asked++
	reply.(*grpc_health_v1.HealthCheckResponse).Status = a.status
	for _, option := range options {
		if header, ok := option.(grpc.HeaderCallOption); ok {
			*header.HeaderAddr = metadata.Pairs(restHeader, a.rest)
		}
	}
	return nil
}

func TestCheckRestsOnlyAfterAPass(t *testing.T) {
	const serving, notServing = grpc_health_v1.HealthCheckResponse_SERVING, grpc_health_v1.HealthCheckResponse_NOT_SERVING
	for name, test := range map[string]struct {
		curator answering
		want    int
	}{
		"a small cluster":  {answering{status: serving, rest: "1.5ms"}, 20},
		"a large one":      {answering{status: serving, rest: "1s"}, 10},
		"past the longest": {answering{status: serving, rest: "1h"}, 5},
		"no rest given":    {answering{status: serving}, 20},
		"no quorum":        {answering{status: notServing, rest: "1s"}, 20},
	} {
		synctest.Test(t, func(t *testing.T) {
			check := NewCuratorCheck(&test.curator)
			for range 20 {
				if err := check(t.Context()); (err == nil) != (test.curator.status == serving) {
					t.Errorf("%s: a check gave %v", name, err)
				}
				time.Sleep(500 * time.Millisecond)
			}
			if test.curator.asked != test.want {
				t.Errorf("%s: the curator was asked %d times in 10 s, want %d", name, test.curator.asked, test.want)
			}
		})
	}
}
