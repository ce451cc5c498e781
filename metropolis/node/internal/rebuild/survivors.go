package rebuild

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

// askTimeout outlasts a member's own two questions to an etcd that has no quorum, and its reading of the log.
const askTimeout = 20 * time.Second

// GetMemberState implements the call.
func (s *Server) GetMemberState(ctx context.Context, _ *pb.GetMemberStateRequest) (*pb.GetMemberStateResponse, error) {
	now := s.Status()
	state := &pb.GetMemberStateResponse{Epoch: now.GetBackends().GetPosition().GetEpoch()}
	if seat := now.GetNode().GetSeat(); seat == nil || seat.GetLearner() {
		return state, nil
	}
	etcd, err := s.Etcd(ctx)
	corrupt := slices.ContainsFunc(etcd.GetAlarms(), func(alarm *pb.EtcdVitals_Alarm) bool { return alarm.GetKind() == "CORRUPT" })
	state.Serves, state.LogPosition = etcd.GetInQuorum() && !corrupt, etcd.GetLogPosition()
	return state, err
}

// survivor is a member that has answered.
type survivor struct {
	name  string
	state *pb.GetMemberStateResponse
}

// checkSurvivors asks every member that this node knows of, and says why its own data must not be used.
func (s *Server) checkSurvivors(ctx context.Context, giveUp []string) error {
	now := s.Status()
	members := now.GetBackends().GetMembers()
	others := make([]survivor, len(members))
	var calls sync.WaitGroup
	for i, member := range members {
		if member.GetNodeId() != s.Credentials.ID() {
			calls.Go(func() { others[i] = survivor{member.GetName(), s.ask(ctx, member)} })
		}
	}
	own, err := s.GetMemberState(ctx, nil)
	calls.Wait()
	// A call that was cut short looks like a member that is off.
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	return judgeSurvivors(survivor{now.GetNode().GetName(), own}, others, giveUp)
}

// ask returns nil for a member that does not answer.
func (s *Server) ask(ctx context.Context, member *pb.Backend) (state *pb.GetMemberStateResponse) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	_ = rpc.Call(ports.On(member.GetAddress(), ports.Management), s.Credentials.ClientTLS(member.GetNodeId()), func(conn *grpc.ClientConn) (err error) {
		state, err = pb.NewNodeRebuildClient(conn).GetMemberState(ctx, &pb.GetMemberStateRequest{})
		return err
	})
	return state
}

// judgeSurvivors refuses to fork a cluster that serves, and to drop writes that another member still has.
// Members of an earlier epoch are from before a rebuild, and count for nothing.
func judgeSurvivors(own survivor, others []survivor, giveUp []string) error {
	others = slices.DeleteFunc(slices.Clone(others), func(other survivor) bool { return other.state.GetEpoch() < own.state.GetEpoch() })
	for _, member := range append([]survivor{own}, others...) {
		if member.state.GetServes() {
			return status.Errorf(codes.FailedPrecondition,
				"%s is in a quorum, so there is nothing to recover: to replace a member, use `metroctl node remove role cm,kc NODE`", member.name)
		}
	}
	fresher := slices.DeleteFunc(others, func(other survivor) bool {
		return other.state.GetLogPosition() == nil || compareLogs(other, own) <= 0 || slices.Contains(giveUp, other.name)
	})
	if len(fresher) == 0 {
		return nil
	}
	var names []string
	for _, member := range fresher {
		names = append(names, member.name)
	}
	slices.Sort(names)
	return status.Errorf(codes.FailedPrecondition,
		"the log of %s goes further than this node's: run `metroctl cluster recover %s`, or lose those writes with --give-up %[1]s",
		strings.Join(names, ","), slices.MaxFunc(fresher, compareLogs).name)
}

func compareLogs(a, b survivor) int {
	x, y := a.state.GetLogPosition(), b.state.GetLogPosition()
	return cmp.Or(cmp.Compare(a.state.GetEpoch(), b.state.GetEpoch()), cmp.Compare(x.GetTerm(), y.GetTerm()), cmp.Compare(x.GetIndex(), y.GetIndex()))
}
