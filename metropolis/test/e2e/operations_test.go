package e2e

import (
	"fmt"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s machines) operations(t *testing.T) []*pb.Operation {
	t.Helper()
	ops, err := cluster.List[pb.Operation](s.Cluster, "operation list")
	must(t, err)
	return ops
}

func (s machines) awaitCordons(t *testing.T, want string) {
	t.Helper()
	cluster.Eventually(t, "the cordoned nodes to be "+want, func() error {
		got, err := s.TryKubectl("get nodes --field-selector spec.unschedulable=true -o jsonpath={.items[*].metadata.name}")
		if err == nil && got != want {
			err = fmt.Errorf("they are %q", got)
		}
		return err
	})
}

func (s machines) rebootAll(t *testing.T) {
	nodes := []string{"node-1", "node-2", "node-3"}
	s.RunReplicatedService(t)
	defer s.Kubectl(t, "delete deployment/web poddisruptionbudget/web service/web")
	var before []*pb.Node
	for _, name := range nodes {
		before = append(before, s.Record(t, name))
	}
	traffic := s.StartTraffic(t, nodes...)
	contains(t, s.Metroctl(t, "node reboot --all"), "node-1 has rebooted", "node-3 has rebooted")
	traffic.SawNoOutage(t)
	s.AwaitReturn(t, before...)
	s.awaitCordons(t, "")
}

// steer has a budget hold a reboot in its drain, after metroctl has gone.
func (s machines) steer(t *testing.T) {
	pod := s.RunPod(t, "guarded", "node-2")
	s.RunPod(t, "twin", "node-2")
	// It would let either go down, but not both.
	s.Kubectl(t, "create poddisruptionbudget guard --min-available 1 --selector", "name in (guarded,twin)")
	defer s.Kubectl(t, "delete poddisruptionbudget/guard pod/guarded pod/twin --now")
	boot := s.Record(t, "node-2").GetStatus().GetBootId()

	contains(t, s.Refusal(t, "node reboot node-2 --timeout 5s"), "pod default/guarded has no controller", "metroctl operation abort")
	s.awaitCordons(t, "node-2")
	contains(t, s.Metroctl(t, "node reboot --no-wait node-1 node-3"), "has begun")
	ops := s.operations(t)
	held, queued := ops[len(ops)-2].GetId(), ops[len(ops)-1].GetId()
	cluster.Eventually(t, "both to say what they wait for", func() error {
		return cluster.Contains(s.Metroctl(t, "operation list"), "default/guard allows 1 of its pods to go down, and 2 would", "the operation "+held+" is at node-2")
	})
	contains(t, s.Refusal(t, "operation abort"), "several operations")
	s.Metroctl(t, "operation abort", queued)

	s.Metroctl(t, "operation pause")
	s.awaitCordons(t, "")
	s.Metroctl(t, "operation resume")
	s.awaitCordons(t, "node-2")
	s.Metroctl(t, "operation abort")
	s.awaitCordons(t, "")
	cluster.Equal(t, "the boot of node-2", s.Record(t, "node-2").GetStatus().GetBootId(), boot)
	cluster.Equal(t, "the pod", s.AwaitPod(t, "name=guarded"), pod)
}
