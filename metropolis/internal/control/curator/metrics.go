package curator

import (
	"context"
	"maps"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/metrics"
	pb "metropolis.local/proto/metropolis/v1"
)

// measure says nothing of the cluster without a quorum: a curator that is cut off would report all
// the others dead.
func (s *server) measure(ctx context.Context, page metrics.Page) {
	cluster, err := s.GetCluster(ctx, &pb.GetClusterRequest{})
	page.Flag("metropolis_curator_quorum", "Whether this curator is in touch with a quorum.", err == nil)
	if err != nil {
		return
	}
	page.Flag("metropolis_curator_leader", "Whether this curator leads.", cluster.GetLeaderId() == s.nodeID)
	page.Gauge("metropolis_curator_failures_tolerated", "Members that can yet fail before the quorum is lost.", float64(cluster.GetFailuresTolerated()))
	page.Flag("metropolis_curator_rollout_halted", "Whether new settings are held up by a node that fails with them.", cluster.GetRollout().GetFailure() != "")
	for _, member := range cluster.GetMembers() {
		page.Flag("metropolis_curator_member_alive", "Whether a consensus member answers, with a quorum.", member.GetAlive(), "node", member.GetName())
	}

	states := map[pb.NodeState]int{}
	for _, node := range s.describeNodes() {
		states[node.GetState()]++
		if node.GetState() == pb.NodeState_NODE_STATE_UP {
			page.Flag("metropolis_curator_node_timed_out", "Whether a node's heartbeats have stopped.",
				node.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT, "node", node.GetName())
		}
	}
	for number, name := range pb.NodeState_name {
		if state := pb.NodeState(number); state != pb.NodeState_NODE_STATE_UNSPECIFIED {
			page.Gauge("metropolis_curator_nodes", "Nodes in each state.", float64(states[state]), "state", strings.TrimPrefix(name, "NODE_STATE_"))
		}
	}
}

// countCalls offers a server's counts for as long as the service of ctx runs.
func countCalls(ctx context.Context) grpc.ServerOption {
	calls := &callCounts{counts: map[callOutcome]uint64{}}
	metrics.Offer(ctx, calls.measure)
	return grpc.StatsHandler(calls)
}

// callCounts is a gRPC stats.Handler that counts the calls that have ended. gRPC reports no end for
// a method that it does not serve, so callers cannot make it grow.
type callCounts struct {
	mu     sync.Mutex // guards counts
	counts map[callOutcome]uint64
}

type callOutcome struct {
	method string
	code   codes.Code
}

type methodKey struct{}

func (*callCounts) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*callCounts) HandleConn(context.Context, stats.ConnStats)                       {}

func (*callCounts) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	return context.WithValue(ctx, methodKey{}, info.FullMethodName)
}

func (c *callCounts) HandleRPC(ctx context.Context, event stats.RPCStats) {
	if end, ok := event.(*stats.End); ok {
		method, _ := ctx.Value(methodKey{}).(string)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.counts[callOutcome{strings.TrimPrefix(method, "/"), status.Code(end.Error)}]++
	}
}

func (c *callCounts) measure(_ context.Context, page metrics.Page) {
	c.mu.Lock()
	counts := maps.Clone(c.counts)
	c.mu.Unlock()
	for call, count := range counts {
		page.Counter("metropolis_curator_calls_total", "Calls that this curator has finished.", float64(count), "method", call.method, "code", call.code.String())
	}
}
