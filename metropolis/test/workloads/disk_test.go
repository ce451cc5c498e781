package workloads

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/test/internal/cluster"
)

// onSmallDisk moves the node in $node to one file system of 2 GiB, made in $work.
const onSmallDisk = `
mke2fs -q -t ext4 -m 0 "$work/image" 2G
mkdir "$work/disk"
mount -o loop "$work/image" "$work/disk"
for dir in state var; do
	cp -a "$node/$dir" "$work/disk/"
	mount --bind "$work/disk/$dir" "$node/$dir"
done`

// diskFiller is a pod on node-1, given its name, its volume and what it runs.
const diskFiller = `
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  nodeSelector: {kubernetes.io/hostname: node-1}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  volumes: [{name: data, %s}]
  containers:
    - {name: fill, image: ` + cluster.DemoImage + `, args: [sh, -c, %q], volumeMounts: [{name: data, mountPath: /data}]}
`

func claimOf(size string) string {
	return "ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: " + size + "}}}}}"
}

// testFullDisk fills the disk that the cluster's only etcd is on.
func testFullDisk(t *testing.T, c *cluster.Cluster) {
	c.RestartOnMounts(t, "node-1", onSmallDisk)
	node := c.Node(t, "node-1")
	var disk unix.Statfs_t
	if err := unix.Statfs(node.Path("/var"), &disk); err != nil || int64(disk.Blocks)*disk.Bsize > 2<<30 {
		t.Fatalf("node-1 is not on the small disk: %+v, %v", disk, err)
	}
	etcd, management := node.Process(t, "etcd"), node.Process(t, "metropolis-node")
	fill := func(name, volume, script string) {
		c.Kubectl(t, "apply --filename", cluster.File(t, "pod.yaml", fmt.Sprintf(diskFiller, name, volume, script)))
	}

	fill("greedy", claimOf("1200Mi"), "true")
	fill("modest", claimOf("256Mi"), "cat /dev/zero >/data/fill; true")
	c.Kubectl(t, "wait pod modest --for=jsonpath={.status.phase}=Succeeded --timeout 2m")
	cluster.Must(t, cluster.Contains(c.Kubectl(t, "logs modest"), "No space left"))
	cluster.Must(t, cluster.Contains(c.Kubectl(t, "describe pod greedy"), "did not have enough free storage"))
	c.Kubectl(t, "delete pod greedy modest")
	if node.Process(t, "etcd") != etcd {
		t.Error("a full volume restarted etcd")
	}

	floodDisk(t, c, fill)
	if node.Process(t, "metropolis-node") != management {
		t.Error("the node process restarted")
	}
}

// floodDisk takes the disk's last byte, through logs and an emptyDir. Writes to the API may fail
// until the kubelet has evicted the pod, but none that succeeded may be lost.
func floodDisk(t *testing.T, c *cluster.Cluster, fill func(name, volume, script string)) {
	var written []string
	writes := cluster.StartLoad(t, func() error {
		object, err := c.Kubernetes().CoreV1().ConfigMaps(metav1.NamespaceDefault).Create(t.Context(), &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{GenerateName: "filler-"},
			Data:       map[string]string{"text": strings.Repeat("x", 8<<10)},
		}, metav1.CreateOptions{})
		if err == nil {
			written = append(written, object.Name)
		}
		return err
	})
	fill("flood", "emptyDir: {}", "head -c 100000000 /dev/zero; while :; do cat /dev/zero >>/data/fill; sleep 1; done")
	cluster.Eventually(t, "the pod to be evicted", func() error {
		c.Metroctl(t, "debug tree node-1")
		reason, _ := c.TryKubectl("get pod flood -o jsonpath={.status.reason}") // the load counts the failures
		return cluster.Contains(reason, "Evicted")
	})
	c.Kubectl(t, "wait node/node-1 --for condition=DiskPressure=true")
	c.Kubectl(t, "wait node/node-1 --for condition=DiskPressure=false --timeout 2m")
	c.RunPod(t, "after", "node-1")
	tally := writes.Finish(t)
	t.Logf("%d writes failed, and the longest gap was %s", len(tally.Failures), tally.LongestGap)
	kept := c.Kubectl(t, "get configmaps -o name")
	cluster.Must(t, cluster.Contains(kept, written...))
}
