package cluster

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "metropolis.local/proto/metropolis/v1"
)

const ballastBytes = 1000 << 10

// FillEtcd stores ConfigMaps until the only member's partition allows no more. It checks that etcd then
// refuses writes and has never crashed, and that neither a setting nor a repair takes the quota further.
func (c *Cluster) FillEtcd(t *testing.T, node string) {
	t.Helper()
	limit := c.Record(t, node).GetStatus().GetMaxEtcdQuotaBytes()
	configMaps := c.StreamsAt(c.Node(t, node).Address).CoreV1().ConfigMaps(metav1.NamespaceDefault)
	data, stored := make([]byte, ballastBytes), int64(0)
	Poll(t, "etcd to be full of live data", 10*c.Patience, pause, func() (err error) {
		for err == nil && stored*ballastBytes < 2*limit {
			_, _ = rand.Read(data)
			ballast := &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{GenerateName: "ballast-", Labels: map[string]string{"ballast": ""}}, BinaryData: map[string][]byte{"data": data},
			}
			if _, err = configMaps.Create(t.Context(), ballast, metav1.CreateOptions{}); err == nil {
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
}

// EmptyEtcd follows the manual from an etcd that FillEtcd has filled to one that has room.
func (c *Cluster) EmptyEtcd(t *testing.T, node string) {
	t.Helper()
	MustContain(t, c.Warnings(t, "cluster repair"), "delete objects now")
	MustContain(t, c.Refusal(t, "cluster config set --yes", File(t, "cluster.yaml", "etcd: {quota: 8Gi}")), "the state partition of "+node)
	Poll(t, "the objects to be deleted", c.Patience, pause, func() error {
		_, err := c.TryMetroctl("kubectl delete --raw /api/v1/namespaces/default/configmaps?labelSelector=ballast")
		return err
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
