package curator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

// events returns those of a kind, each as "USER/NODE: MESSAGE".
func (c *cluster) events(kind pb.EventKind) (lines []string) {
	c.t.Helper()
	stream := must(c.manage().GetEvents(c.ctx, &pb.GetEventsRequest{}))
	for {
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return lines
		}
		check(c.t, err)
		if e := response.GetEvent(); e.GetKind() == kind {
			lines = append(lines, fmt.Sprintf("%s/%s: %s", e.GetUser(), e.GetNodeName(), e.GetMessage()))
		}
	}
}

// awaitEvents ignores their order, since a slow etcd can store an event after its call has returned.
func (c *cluster) awaitEvents(kind pb.EventKind, want ...string) {
	c.t.Helper()
	var got []string
	await(c.t, fmt.Sprintf("the events include %q", want), func() bool {
		got = c.events(kind)
		return !slices.ContainsFunc(want, func(line string) bool { return !slices.Contains(got, line) })
	})
	if len(got) != len(want) {
		c.t.Errorf("got the events %q, want %q", got, want)
	}
}

func TestChangesAreRecorded(t *testing.T) {
	c := newCluster(t)
	id, secret := c.ticket(&pb.CreateTicketRequest{MaxUses: 1})
	n := c.newNode("worker")
	check(t, errors.Join(n.register(secret), n.register(secret), n.approve(), n.register(nil)))
	olga := pb.NewManagementClient(c.as(c.addUser("olga", operator)))
	check(t, errorOf(olga.UpdateNodeRoles(c.ctx, roleChange(n.selector(), "+kw"))))

	// Reads, rehearsals and refusals change nothing.
	check(t, errorOf(c.manage().ListTickets(c.ctx, &pb.ListTicketsRequest{})))
	check(t, errorOf(c.manage().DeleteNode(c.ctx, &pb.DeleteNodeRequest{Node: n.selector(), DryRun: true})))
	refused(t, n.change("+kc"), codes.FailedPrecondition, "no ConsensusMember")

	check(t, errorOf(n.curator().RecordEvent(c.ctx, &pb.RecordEventRequest{User: "olga", Message: strings.Repeat("é", store.MaxEventMessage)})))
	check(t, n.delete())
	c.awaitEvents(pb.EventKind_EVENT_KIND_CHANGE,
		"owner/: CreateTicket max_uses=1 id="+id, "owner/worker: ApproveNode", "owner/: InviteUser name=olga role=operator",
		"olga/: AcceptInvitation role=operator", "olga/worker: UpdateNodeRoles kubernetes_worker=true", "owner/worker: DeleteNode")
	c.awaitEvents(pb.EventKind_EVENT_KIND_MEMBERSHIP,
		"/worker: it waits for approval, from "+n.address, "/worker: it has joined the cluster, from "+n.address)
	c.awaitEvents(pb.EventKind_EVENT_KIND_NODE, "olga/worker: "+strings.Repeat("é", 254)+"...")
	c.awaitEvents(pb.EventKind_EVENT_KIND_ELECTION, "/first: its curator is the leader")
}

func TestHealthIsRecordedOnceAcrossLeaders(t *testing.T) {
	const stopped, back = "/first: its heartbeats have stopped", "/first: its heartbeats are back"
	c := newCluster(t)
	c.awaitEvents(pb.EventKind_EVENT_KIND_HEALTH, stopped)
	c.depose()()
	await(t, "it is recorded as back", func() bool {
		check(t, c.first.heartbeat())
		return slices.Contains(c.events(pb.EventKind_EVENT_KIND_HEALTH), back)
	})
	if got := c.events(pb.EventKind_EVENT_KIND_HEALTH); !slices.Equal(got[:2], []string{stopped, back}) {
		t.Errorf("got %q", got)
	}
}

func TestEventsAreBoundedByKind(t *testing.T) {
	c := newCluster(t)
	check(t, c.first.label("rack", "a"))
	for i := range store.EventsPerKind + 5 {
		check(t, errorOf(c.first.curator().RecordEvent(c.ctx, &pb.RecordEventRequest{User: "ann", Message: fmt.Sprint(i)})))
	}
	got := c.events(pb.EventKind_EVENT_KIND_NODE)
	if len(got) != store.EventsPerKind || got[0] != "ann/first: 5" || got[store.EventsPerKind-1] != "ann/first: 1004" {
		t.Errorf("got %d events, from %q to %q", len(got), got[0], got[len(got)-1])
	}
	c.awaitEvents(pb.EventKind_EVENT_KIND_CHANGE, "owner/first: UpdateNodeLabels set=rack:a")
}

func TestACallOutlivesItsEventWhenEtcdIsFull(t *testing.T) {
	c := newCluster(t)
	check(t, c.first.label("rack", "a"))
	c.awaitEvents(pb.EventKind_EVENT_KIND_CHANGE, "owner/first: UpdateNodeLabels set=rack:a")
	check(t, errorOf(etcdserverpb.NewMaintenanceClient(c.first.client.ActiveConnection()).Alarm(c.ctx, &etcdserverpb.AlarmRequest{
		Action: etcdserverpb.AlarmRequest_ACTIVATE, MemberID: c.first.memberID(), Alarm: etcdserverpb.AlarmType_NOSPACE,
	})))
	check(t, c.first.label("rack", "a")) // It needs no write.
	c.awaitEvents(pb.EventKind_EVENT_KIND_CHANGE, "owner/first: UpdateNodeLabels set=rack:a")
}

// hangUp is a follower that has gone by the time it has been sent the past events.
type hangUp struct {
	grpc.ServerStream
	ctx    context.Context
	cancel context.CancelFunc
}

func (h hangUp) Context() context.Context { return h.ctx }

func (h hangUp) Send(*pb.GetEventsResponse) error {
	h.cancel()
	return nil
}

func TestAFollowerThatHangsUpLeavesNoStreamOpen(t *testing.T) {
	c := newCluster(t)
	c.awaitEvents(pb.EventKind_EVENT_KIND_ELECTION, "/first: its curator is the leader")
	s := &server{store: c.loaded()}
	pprof.Do(c.ctx, pprof.Labels("follower", "gone"), func(ctx context.Context) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		refused(t, s.GetEvents(&pb.GetEventsRequest{Follow: true}, hangUp{ctx: ctx, cancel: cancel}), codes.Unavailable, "stopping")
	})
	await(t, "the goroutines that the call started have ended", func() bool {
		var running strings.Builder
		check(t, pprof.Lookup("goroutine").WriteTo(&running, 1))
		return !strings.Contains(running.String(), `"follower":"gone"`)
	})
}
