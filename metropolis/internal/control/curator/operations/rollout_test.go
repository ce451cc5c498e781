package operations

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/control/curator/disruption"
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
			r.Statuses[id] = &pb.NodeStatus{KnowsOperations: true, Settings: &pb.SettingsStatus{Generation: generation, Running: !isBad(id)}}
		}
		for _, id := range ids {
			r.Nodes[id] = &pb.Node{Id: id, Name: id, State: pb.NodeState_NODE_STATE_UP, Roles: roles("kw")}
			report(id)
		}
		for step := range 200 {
			if step < 100 && random.IntN(8) == 0 {
				r.Cluster = must(withDesired(r, withPassword(fmt.Sprint([]string{"good", "bad"}[random.IntN(2)], step))))
			} else if step == 100 {
				r.Cluster = must(withDesired(r, withPassword("good")))
			}
			report(ids[random.IntN(4)])
			if _, next := advanceRollout(r, disruption.Observation{Health: func(id string) pb.Health {
				return map[bool]pb.Health{false: pb.Health_HEALTH_HEALTHY, true: pb.Health_HEALTH_HEARTBEAT_TIMEOUT}[id == "dead"]
			}}); next != nil {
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

// rollOut runs a rollout for as long as it moves. The nodes that are broken fail with any settings.
func (f *fleet) rollOut(change func(*pb.ClusterSettings), broken ...string) *pb.Rollout {
	if change != nil {
		_, settings := f.DesiredSettings()
		settings = proto.CloneOf(settings)
		change(settings)
		f.Cluster = withRollout(f.Records, settings)
	}
	for {
		for id, status := range f.Statuses {
			generation, _ := f.ServedSettings(id)
			if status.Settings = (&pb.SettingsStatus{Generation: generation, Running: true}); slices.Contains(broken, id) {
				status.Settings = &pb.SettingsStatus{Generation: generation, Failure: "it is broken"}
			}
		}
		progress, next := advanceRollout(f.Records, f.observe())
		if next == nil {
			return progress
		}
		f.Cluster = next
	}
}

func TestABrokenWorkerBlocksOnlyWhatItReads(t *testing.T) {
	f := newFleet(3, 2)
	apiserver := func(s *pb.ClusterSettings) { s.ExtraArgs = &pb.ClusterSettings_ExtraArgs{Apiserver: []string{"--v=2"}} }
	if left := f.rollOut(apiserver, "w0"); left != nil {
		t.Errorf("a flag of the apiserver's is held up: %v", left)
	}
	if left := f.rollOut(func(s *pb.ClusterSettings) { s.Registries = withPassword("new").GetRegistries() }, "w0"); left.GetFailure() != "it is broken" {
		t.Errorf("a registry is not held up: %v", left)
	}
	f.Update = must(newUpdate(f.Records, manifestOf(releaseOf("v1.1", "v3.7.0")), 1, f.observe()))
	if f.Update.SnapshotDone = true; len(f.advance(store.UpdateID, findings{}).GetTurns()) == 0 {
		t.Errorf("an update, which may be the cure, does not begin: %v", f.Update)
	}
	f.Update, f.Cluster = nil, withRollout(f.Records, f.Cluster.GetSettings())
	if f.Cluster.Rollout.Reverting = true; f.rollOut(nil, "w0") != nil {
		t.Errorf("an abort does not end it: %v", f.Cluster)
	}
}

func TestSettingsRestartEtcdOnlyWithinTheQuorum(t *testing.T) {
	grow := func(s *pb.ClusterSettings) { s.Etcd.QuotaBytes *= 2 }
	f := newFleet(3, 1)
	f.down["m2"] = true
	if left := f.rollOut(grow); !strings.Contains(left.GetWaiting(), "no quorum without m0 while m2 is down") {
		t.Errorf("with one of three off: %v", left)
	}
	f.down["m2"], f.Update = false, &pb.Update{Turns: []*pb.Turn{{NodeId: "w0", Name: "w0", Step: pb.TurnStep_TURN_STEP_BOOT}}}
	if left := f.rollOut(nil); left.GetWaiting() != "the operation update is at w0" {
		t.Errorf("while an update reboots a node: %v", left)
	}
	if f.Update = nil; f.rollOut(nil) != nil {
		t.Errorf("with all well: %v", f.Cluster)
	}
	if left := newFleet(2, 1).rollOut(grow); left != nil {
		t.Errorf("with two members: %v", left)
	}
}
