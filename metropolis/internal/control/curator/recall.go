package curator

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	recallInterval = 3 * time.Second
	recallsAtOnce  = 32
	// recallsInRound keeps thousands of silent nodes from taking up the leader just as they come back.
	recallsInRound = 64
)

// recall is the leader's service that tells silent nodes where the members are. A node that was
// off while they all moved or were replaced has no one left to ask.
func (s *server) recall(ctx context.Context) error {
	supervisor.Healthy(ctx)
	for tick := time.Tick(recallInterval); ; {
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
		request := &pb.UpdateAddressesRequest{Backends: s.currentBackends()}
		var refusal event.Value[string]
		var calls errgroup.Group
		calls.SetLimit(recallsAtOnce)
		for _, node := range read(s.store, s.toRecall) {
			calls.Go(func() error {
				address := ports.On(node.GetStatus().GetExternalAddress(), ports.Management)
				return s.call(ctx, address, node.GetId(), node.GetId(), func(ctx context.Context, conn *grpc.ClientConn) error {
					_, err := pb.NewNodeManagementClient(conn).UpdateAddresses(ctx, request)
					if status.Code(err) == codes.FailedPrecondition {
						refusal.Set(node.GetName() + " does not follow: " + status.Convert(err).Message())
					}
					return err
				})
			})
		}
		_ = calls.Wait() // A silent node is most likely off, and its health says so already.
		supervisor.Note(ctx, refusal.Get())
	}
}

// toRecall returns the silent nodes, or a sample of them if they are many.
func (s *server) toRecall(r *records) []*pb.Node {
	silent := slices.DeleteFunc(enrolledIDs(r), func(id string) bool { return s.health(id) == pb.Health_HEALTH_HEALTHY })
	sample := make([]*pb.Node, min(len(silent), recallsInRound))
	for i, chosen := range rand.Perm(len(silent))[:len(sample)] {
		sample[i] = r.describe(r.nodes[silent[chosen]])
	}
	return sample
}
