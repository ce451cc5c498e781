package curator

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

func withPassword(password string) *pb.ClusterSettings {
	s := config.Default()
	s.Registries = []*pb.ClusterSettings_Registry{{Host: "a.test", Login: &pb.ClusterSettings_Login{Username: "u", Password: password}}}
	return s
}

func (c *cluster) set(s *pb.ClusterSettings) error {
	return errorOf(c.manage().UpdateSettings(c.ctx, &pb.UpdateSettingsRequest{Settings: s}))
}

func (n *node) served() *pb.WatchNodeResponse {
	return next(n.c.t, must(n.curator().WatchNode(n.c.ctx, &pb.WatchNodeRequest{})))
}

// take waits until the node is served a generation, and reports on it.
func (n *node) take(report *pb.SettingsStatus) {
	await(n.c.t, n.name+"'s turn", func() bool {
		check(n.c.t, n.c.first.heartbeat())
		check(n.c.t, n.heartbeat())
		return n.served().GetSettingsGeneration() == report.GetGeneration()
	})
	check(n.c.t, n.report(&pb.NodeStatus{Settings: report}))
}

func TestRolloutStopsAndIsMendedUnderAnotherLeader(t *testing.T) {
	c := newCluster(t)
	worker := c.enrol("second", "kw")
	unsafe := config.Default()
	unsafe.Network.Domain = "other.test"
	refused(t, c.set(unsafe), codes.FailedPrecondition, "network.domain")
	refused(t, c.set(nil), codes.InvalidArgument, "name")

	check(t, c.set(withPassword("bad")))
	c.first.take(&pb.SettingsStatus{Generation: 1, Failure: "it broke"})
	if r := c.status().GetRollout(); r.GetNode() != "first" || r.GetFailure() != "it broke" || worker.served().GetSettingsGeneration() != 0 {
		t.Fatalf("the rollout is %v, and the worker is served %v", r, worker.served())
	}

	check(t, c.set(withPassword("hunter2")))
	c.first.take(&pb.SettingsStatus{Generation: 2, Running: true})
	c.depose()()
	worker.take(&pb.SettingsStatus{Generation: 2, Running: true})
	await(t, "the rollout to end", func() bool {
		check(t, c.first.heartbeat())
		check(t, worker.heartbeat())
		return c.status().GetRollout() == nil
	})

	check(t, c.set(c.status().GetSettings()))
	if status := c.status(); status.GetSettingsGeneration() != 2 || strings.Contains(fmt.Sprint(status, c.first.served()), "hunter2") {
		t.Errorf("a reader sees %v, and a node that is no worker %v", status, c.first.served())
	}
	if got := worker.served().GetSettings(); !proto.Equal(got, withPassword("hunter2")) {
		t.Errorf("the worker is served %v", got)
	}
}

// However wishes, reports and deaths interleave, bad settings break no node while another is broken
// by them, and good settings mend all the nodes that live.
func TestRolloutBreaksOneNodeAtMost(t *testing.T) {
	for seed := range uint64(200) {
		random, r := rand.New(rand.NewPCG(seed, 0)), newRecords()
		r.cluster = &storedv1.Cluster{Settings: withPassword("good")}
		ids := []string{"a", "b", "c", "d", "dead"}
		isBad := func(id string) bool {
			_, s := r.served(id)
			return strings.HasPrefix(s.GetRegistries()[0].GetLogin().GetPassword(), "bad")
		}
		report := func(id string) {
			generation, _ := r.served(id)
			r.statuses[id] = &pb.NodeStatus{Settings: &pb.SettingsStatus{Generation: generation, Running: !isBad(id)}}
		}
		for _, id := range ids {
			r.nodes[id] = &pb.Node{Id: id, Name: id, State: pb.NodeState_NODE_STATE_UP}
			report(id)
		}
		for step := range 200 {
			if step < 100 && random.IntN(8) == 0 {
				r.cluster = must(r.withWish(withPassword(fmt.Sprint([]string{"good", "bad"}[random.IntN(2)], step))))
			} else if step == 100 {
				r.cluster = must(r.withWish(withPassword("good")))
			}
			report(ids[random.IntN(4)])
			if _, next := r.advanceRollout(func(id string) pb.Health {
				return map[bool]pb.Health{false: pb.Health_HEALTH_HEALTHY, true: pb.Health_HEALTH_HEARTBEAT_TIMEOUT}[id == "dead"]
			}); next != nil {
				r.cluster = next
			}
			broken := 0
			for _, id := range ids {
				if isBad(id) {
					broken++
				}
			}
			if broken > 1 {
				t.Fatalf("seed %d, step %d: %d nodes have bad settings: %v", seed, step, broken, r.cluster)
			}
		}
		if _, s := r.served("dead"); r.cluster.GetRollout() != nil || !proto.Equal(s, withPassword("good")) {
			t.Fatalf("seed %d ends with %v", seed, r.cluster)
		}
	}
}

func TestRolloutWaitsForANodeThatAnUpdateReboots(t *testing.T) {
	r := newRecords()
	r.cluster = &storedv1.Cluster{Settings: withPassword("old")}
	r.nodes["a"] = &pb.Node{Id: "a", Name: "a", State: pb.NodeState_NODE_STATE_UP}
	r.cluster = must(r.withWish(withPassword("new")))
	for step, goesOn := range map[pb.TurnStep]bool{pb.TurnStep_TURN_STEP_BOOT: false, pb.TurnStep_TURN_STEP_UNCORDON: true} {
		r.update = &pb.Update{Turns: []*pb.Turn{{NodeId: "b", Step: step}}}
		if _, next := r.advanceRollout(func(string) pb.Health { return pb.Health_HEALTH_HEALTHY }); (next != nil) != goesOn {
			t.Errorf("at %s, the next record is %v", step, next)
		}
	}
}
