package controller

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fakeCurator begins each watch with its list, and then sends what the test does.
type fakeCurator struct {
	pb.CuratorClient
	list    event.Value[[]*pb.RosterEntry]
	changes chan *pb.WatchRosterResponse // nil breaks the watch
}

func (c *fakeCurator) WatchRoster(ctx context.Context, _ *pb.WatchRosterRequest, _ ...grpc.CallOption) (grpc.ServerStreamingClient[pb.WatchRosterResponse], error) {
	return &fakeWatch{ctx: ctx, curator: c}, nil
}

type fakeWatch struct {
	grpc.ClientStream
	ctx     context.Context
	curator *fakeCurator
	begun   bool
}

func (w *fakeWatch) Recv() (*pb.WatchRosterResponse, error) {
	if !w.begun {
		w.begun = true
		return &pb.WatchRosterResponse{Changed: w.curator.list.Get()}, nil
	}
	select {
	case response := <-w.curator.changes:
		if response == nil {
			return nil, errors.New("the curator is gone")
		}
		return response, nil
	case <-w.ctx.Done():
		return nil, w.ctx.Err()
	}
}

// entry describes a node with the roles m (member), c (controller) and w (worker).
func entry(id, roles string) *pb.RosterEntry {
	e := &pb.RosterEntry{NodeId: id, Name: "node-" + id, PodCidr: "10.192.1.0/24", Roles: &pb.Roles{}, ListsTaints: true}
	for _, role := range roles {
		switch role {
		case 'm':
			e.Roles.ConsensusMember = &pb.Roles_ConsensusMember{}
		case 'c':
			e.Roles.KubernetesController = &pb.Roles_KubernetesController{}
		case 'w':
			e.Roles.KubernetesWorker = &pb.Roles_KubernetesWorker{}
		}
	}
	return e
}

func membersOf(entries ...*pb.RosterEntry) nodesByID {
	return nodesByID{}.with(&pb.WatchRosterResponse{Changed: entries})
}

// start runs s until the test ends, and returns once it is healthy.
func start(t *testing.T, s supervisor.Service) {
	t.Helper()
	ready := make(chan error, 1)
	var running sync.WaitGroup
	running.Go(func() {
		_ = supervisor.New(logtree.New()).Run(t.Context(), func(ctx context.Context) error {
			child := supervisor.Start(ctx, "test", s)
			patience, cancel := context.WithTimeout(ctx, time.Minute)
			defer cancel()
			ready <- child.Ready(patience)
			return supervisor.Wait(ctx)
		})
	})
	t.Cleanup(running.Wait)
	check(t, <-ready)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestRosterFollowsAndOutlastsItsWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		curator := &fakeCurator{changes: make(chan *pb.WatchRosterResponse)}
		curator.list.Set([]*pb.RosterEntry{entry("a", "w"), entry("b", "w")})
		r := &roster{curator: curator}
		expect := func(when string, want ...string) {
			t.Helper()
			synctest.Wait()
			if got := slices.Sorted(maps.Keys(r.latest.Get())); !slices.Equal(got, want) {
				t.Fatalf("%s the roster is %v, want %v", when, got, want)
			}
		}
		start(t, r.follow)
		expect("at first", "a", "b")

		curator.changes <- &pb.WatchRosterResponse{Changed: []*pb.RosterEntry{entry("c", "w")}, Removed: []string{"a"}}
		expect("after a change", "b", "c")

		curator.list.Set([]*pb.RosterEntry{entry("c", "w")})
		curator.changes <- nil
		expect("with no watch", "b", "c")

		time.Sleep(time.Second)
		expect("with a new watch", "c")
	})
}
