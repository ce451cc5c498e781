package daytwo

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// TestSmallPartition has the default quota, on a state partition that is a quarter of that.
func TestSmallPartition(t *testing.T) {
	c := cluster.New(t)
	step(t, "a member moves to a small partition", func(t *testing.T) {
		c.Up(t, "")
		c.Metroctl(t, "node remove role kw node-1")
		c.RestartOnMounts(t, "node-1", `mount -t tmpfs -o size=900m state "$work"; cp -a "$node/state/." "$work"; mount --bind "$work" "$node/state"`)
	})
	var objects int
	step(t, "etcd fills its quota, and not the partition", func(t *testing.T) { objects = c.FillEtcd(t, "node-1") })
	step(t, "at its full quota it can be recovered", func(t *testing.T) {
		node := c.Node(t, "node-1")
		must(t, os.WriteFile(node.Path("/state/membership"), []byte("damage"), 0o600))
		node.Process(t, "metropolis-node").Signal(t, unix.SIGKILL)
		c.AwaitService(t, "node-1", "roleserver.consensus", "wait to join etcd", func(s *pb.ServiceStatus) bool { return s.GetState() != "healthy" })
		c.Metroctl(t, "cluster recover --yes node-1")
	})
	step(t, "deleting objects and a repair make room", func(t *testing.T) { c.EmptyEtcd(t, "node-1", objects) })
}
