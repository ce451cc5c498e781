package cluster

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "metropolis.local/proto/metropolis/v1"
)

const ballastBytes = 1000 << 10

// FillEtcd stores objects until the only member's partition allows no more. They are Events, which the apiserver
// does not cache, or a small machine's memory would run out first. It checks that etcd then
// refuses writes and has never crashed, and that neither a setting nor a repair takes the quota further.
func (c *Cluster) FillEtcd(t *testing.T, node string) (objects int) {
	t.Helper()
	limit := c.Record(t, node).GetStatus().GetMaxEtcdQuotaBytes()
	events := c.StreamsAt(c.Node(t, node).Address).CoreV1().Events(metav1.NamespaceDefault)
	message, stored := strings.Repeat("x", ballastBytes), int64(0)
	Poll(t, "etcd to be full of live data", 10*c.Patience, pause, func() (err error) {
		for err == nil && stored*ballastBytes < 2*limit {
			ballast := &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("ballast-", stored)}, Message: message}
			ballast.InvolvedObject.Namespace = metav1.NamespaceDefault
			// A write that timed out may have been stored.
			if _, err = events.Create(t.Context(), ballast, metav1.CreateOptions{}); err == nil || apierrors.IsAlreadyExists(err) {
				err = nil
				stored++
			}
		}
		if err == nil {
			t.Fatalf("etcd took twice its limit of %d MiB", limit>>20)
		}
		// Until then, dropping history makes room.
		if stored*ballastBytes < limit/100*85 {
			return fmt.Errorf("%d objects are stored: %w", stored, err)
		}
		return Contains(err.Error(), "database space exceeded")
	})
	t.Logf("with a limit of %d MiB, etcd took %d objects", limit>>20, stored)
	c.AwaitService(t, node, "roleserver.consensus.etcd", "have run throughout", func(s *pb.ServiceStatus) bool { return s.GetRestarts() == 0 })
	MustContain(t, c.Refusal(t, "cluster repair --quota 8Gi"), "the state partition of "+node)
	return int(stored)
}

// EmptyEtcd follows the manual from an etcd that FillEtcd has filled to one that has room.
func (c *Cluster) EmptyEtcd(t *testing.T, node string, objects int) {
	t.Helper()
	MustContain(t, c.Warnings(t, "cluster repair"), "delete objects now")
	MustContain(t, c.Refusal(t, "cluster config set --yes", File(t, "cluster.yaml", "etcd: {quota: 8Gi}")), "the state partition of "+node)
	events, deleted := c.StreamsAt(c.Node(t, node).Address).CoreV1().Events(metav1.NamespaceDefault), 0
	Poll(t, "the objects to be deleted", 10*c.Patience, pause, func() error {
		for ; deleted < objects; deleted++ {
			if err := events.Delete(t.Context(), fmt.Sprint("ballast-", deleted), metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
				return err
			}
		}
		return nil
	})
	if said := c.Warnings(t, "cluster repair"); strings.Contains(said, "delete objects") {
		t.Fatal(said)
	}
	Poll(t, "a write, and health to find no fault with etcd", c.Patience, pause, func() error {
		_, writeErr := c.TryMetroctl("node label", node, "room=yes")
		report, err := c.TryMetroctl("cluster health")
		if strings.Contains(report, "(etcd)") && err != nil {
			return errors.New(report)
		}
		return writeErr
	})
}
