package curator

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

const callTimeout = 2 * time.Second

// callRoll returns the members that are alive right now, this one included, and takes in the
// heartbeats that they have heard. A curator answers only if it is in touch with a quorum.
// Heartbeats would not do for this: they show a dead member as healthy for ten seconds.
func (s *server) callRoll(ctx context.Context) map[string]bool {
	alive := map[string]bool{s.nodeID: true}
	var mu sync.Mutex // guards alive
	var calls sync.WaitGroup
	for _, member := range s.store.backends.Get().GetMembers() {
		if member.GetNodeId() == s.nodeID {
			continue
		}
		calls.Go(func() {
			address := ports.On(member.GetAddress(), ports.Curator)
			err := s.call(ctx, address, identity.CuratorName, member.GetNodeId(), func(ctx context.Context, conn *grpc.ClientConn) error {
				heard, err := pb.NewCuratorClient(conn).GetHeartbeats(ctx, &pb.GetHeartbeatsRequest{})
				s.heartbeats.merge(heard.GetAges())
				return err
			})
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				alive[member.GetNodeId()] = true
			}
		})
	}
	calls.Wait()
	return alive
}

// call makes one short call to a server of node id.
func (s *server) call(ctx context.Context, address, serverName, id string, do func(context.Context, *grpc.ClientConn) error) error {
	return s.callWithin(ctx, callTimeout, address, serverName, id, do)
}

func (s *server) callWithin(ctx context.Context, timeout time.Duration, address, serverName, id string, do func(context.Context, *grpc.ClientConn) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	config := s.credentials.ClientTLS(serverName)
	config.VerifyConnection = identity.RequireNode(id)
	return rpc.Call(address, config, func(conn *grpc.ClientConn) error { return do(ctx, conn) })
}
