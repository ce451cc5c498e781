package vm

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// TestUpdateOfAMachine has a member that is no controller, which boots in a fraction of the time.
// The rollout itself is tested with local clusters.
func TestUpdateOfAMachine(t *testing.T) {
	o, m := newOperator(t), newMachine(t, newLAN(t), 1)
	publisher := o.NewMachinePublisher(t)
	next := publisher.Bundle(t, publisher.Release(t, "next"))
	var first string
	// settled waits until the node is fit to update, and returns its version.
	settled := func(t *testing.T) (version string) {
		await(t, "the node to settle", 2*time.Second, func() error {
			update, updateErr := cluster.Get[pb.GetUpdateResponse](o.Cluster, "cluster update status")
			nodes, nodesErr := cluster.List[pb.Node](o.Cluster, "node list")
			if err := errors.Join(updateErr, nodesErr); err != nil {
				return err
			}
			node := nodes[0]
			if version = node.GetStatus().GetVersion(); node.GetHealth() != pb.Health_HEALTH_HEALTHY || !node.GetStatus().GetSettings().GetRunning() || len(update.GetUpdate().GetTurns()) > 0 {
				return fmt.Errorf("it is %v, in %v", node, update)
			}
			return nil
		})
		return version
	}
	runs := func(t *testing.T, want string) {
		t.Helper()
		if got := settled(t); got != want {
			t.Fatalf("the node runs %s, want %s", got, want)
		}
	}

	step(t, "a machine founds a cluster", func(t *testing.T) {
		o.Metroctl(t, "install --bootstrap", m.disk(), "--config", cluster.File(t, "cluster.yaml", publisher.Settings()))
		m.powerOn(t)
		m.awaitConsole(t, m.address)
		o.Metroctl(t, "node list --endpoints", m.address)
		o.Metroctl(t, "node remove role kc", m.name)
		first = settled(t)
	})
	step(t, "power fails while the slot is written", func(t *testing.T) {
		var said strings.Builder
		update := o.MetroctlCommand(t.Context(), "cluster update --timeout", patience.String(), next)
		update.Stderr = &said
		must(t, update.Start())
		m.awaitConsole(t, "writing next to slot b")
		m.cutPower()
		m.powerOn(t)
		if update.Wait() == nil {
			t.Error("the command succeeded")
		}
		contains(t, said.String(), "has halted", "it stays on "+first)
		runs(t, first)
	})
	step(t, "the initramfs falls back from a root that was cut short before it was signed", func(t *testing.T) {
		root, err := os.ReadFile("../../../out/image/root.squashfs")
		must(t, err)
		contains(t, o.Refusal(t, "cluster update", publisher.BundleOf(t, publisher.Release(t, "cut"), root[:1<<20])), "has halted", "it stays on "+first)
		contains(t, m.console(), "falling back to the other slot")
		runs(t, first)
	})
	step(t, "init falls back from a slot that cannot check the disk", func(t *testing.T) {
		unhealthy := publisher.Bundle(t, publisher.Release(t, "bad"), "usr/bin/e2fsck")
		contains(t, o.Refusal(t, "cluster update", unhealthy), "has halted", "it stays on "+first)
		contains(t, m.console(), "slot b is on trial", "falling back: ")
		runs(t, first)
	})
	step(t, "a good bundle is kept through a power cut", func(t *testing.T) {
		contains(t, o.Metroctl(t, "cluster update", next), "The cluster runs next")
		m.cutPower()
		m.powerOn(t)
		m.awaitConsole(t, m.address)
		runs(t, "next")
		if strings.Contains(m.console(), "on trial") {
			t.Error("the slot is on trial again")
		}
	})
	step(t, "the node rolls back", func(t *testing.T) {
		contains(t, o.Metroctl(t, "node rollback --yes", m.name), "runs "+first)
	})
}
