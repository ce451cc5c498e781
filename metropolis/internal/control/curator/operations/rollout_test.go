package operations

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/control/curator/store"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

func withPassword(password string) *pb.ClusterSettings {
	s := config.Default()
	s.Registries = []*pb.ClusterSettings_Registry{{Host: "a.test", Login: &pb.ClusterSettings_Login{Username: "u", Password: password}}}
	return s
}

// However new settings, reports and deaths interleave, bad settings break no node while another is broken
// by them, and good settings mend all the nodes that live.
func TestRolloutBreaksOneNodeAtMost(t *testing.T) {
	for seed := range uint64(200) {
		random, r := rand.New(rand.NewPCG(seed, 0)), store.NewRecords()
		r.Cluster = &storedv1.Cluster{Settings: withPassword("good")}
		ids := []string{"a", "b", "c", "d", "dead"}
		isBad := func(id string) bool {
			_, s := r.ServedSettings(id)
			return strings.HasPrefix(s.GetRegistries()[0].GetLogin().GetPassword(), "bad")
		}
		report := func(id string) {
			generation, _ := r.ServedSettings(id)
			r.Statuses[id] = &pb.NodeStatus{Settings: &pb.SettingsStatus{Generation: generation, Running: !isBad(id)}}
		}
		for _, id := range ids {
			r.Nodes[id] = &pb.Node{Id: id, Name: id, State: pb.NodeState_NODE_STATE_UP}
			report(id)
		}
		for step := range 200 {
			if step < 100 && random.IntN(8) == 0 {
				r.Cluster = must(withDesired(r, withPassword(fmt.Sprint([]string{"good", "bad"}[random.IntN(2)], step))))
			} else if step == 100 {
				r.Cluster = must(withDesired(r, withPassword("good")))
			}
			report(ids[random.IntN(4)])
			if _, next := advanceRollout(r, func(id string) pb.Health {
				return map[bool]pb.Health{false: pb.Health_HEALTH_HEALTHY, true: pb.Health_HEALTH_HEARTBEAT_TIMEOUT}[id == "dead"]
			}); next != nil {
				r.Cluster = next
			}
			broken := 0
			for _, id := range ids {
				if isBad(id) {
					broken++
				}
			}
			if broken > 1 {
				t.Fatalf("seed %d, step %d: %d nodes have bad settings: %v", seed, step, broken, r.Cluster)
			}
		}
		if _, s := r.ServedSettings("dead"); r.Cluster.GetRollout() != nil || !proto.Equal(s, withPassword("good")) {
			t.Fatalf("seed %d ends with %v", seed, r.Cluster)
		}
	}
}

func TestRolloutWaitsForANodeThatAnUpdateReboots(t *testing.T) {
	r := store.NewRecords()
	r.Cluster = &storedv1.Cluster{Settings: withPassword("old")}
	r.Nodes["a"] = &pb.Node{Id: "a", Name: "a", State: pb.NodeState_NODE_STATE_UP}
	r.Cluster = must(withDesired(r, withPassword("new")))
	for step, goesOn := range map[pb.TurnStep]bool{pb.TurnStep_TURN_STEP_BOOT: false, pb.TurnStep_TURN_STEP_UNCORDON: true} {
		r.Update = &pb.Update{Turns: []*pb.Turn{{NodeId: "b", Step: step}}}
		if _, next := advanceRollout(r, func(string) pb.Health { return pb.Health_HEALTH_HEALTHY }); (next != nil) != goesOn {
			t.Errorf("at %s, the next record is %v", step, next)
		}
	}
}
