// Package vm tells the stories of machines: it boots the disk image under QEMU, with the command
// line that the manual gives. A boot takes minutes, so each one serves as many steps as it can.
//
// Each test runs in a network namespace of its own, which holds its machines, its DHCP and NTP
// servers, and no way out. Run them with `make test-vm`.
package vm

import (
	"encoding/json"
	"errors"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/runner"
	pb "metropolis.local/proto/metropolis/v1"
)

// patience bounds each command and each wait, on machines that are emulated.
const patience = 8 * time.Minute

func TestMain(m *testing.M) { runner.Main(m, runner.Heavy, nil) }

var (
	step     = cluster.Step
	must     = cluster.Must
	contains = cluster.MustContain
)

// await is cluster.Eventually for slow machines, which a busy test would slow further.
func await(t *testing.T, what string, pause time.Duration, check func() error) {
	t.Helper()
	cluster.Poll(t, what, patience, pause, check)
}

// operator has metroctl, and no other way into a machine than through pods.
type operator struct{ *cluster.Cluster }

func newOperator(t *testing.T) operator {
	t.Helper()
	c := cluster.New(t)
	c.Patience = patience
	return operator{c}
}

// awaitOutput repeats a command until it succeeds and prints all the parts.
func (o operator) awaitOutput(t *testing.T, words string, parts ...string) (output string) {
	t.Helper()
	await(t, words, 4*time.Second, func() (err error) {
		if output, err = o.TryMetroctl(words); err != nil {
			return err
		}
		return cluster.Contains(output, parts...)
	})
	return output
}

// runPod starts a pod of the demo image, and waits until a command runs in it. If script is not
// empty, the pod is privileged, sees the node's processes and its root at /node, and runs that.
func (o operator) runPod(t *testing.T, name, node, script string) {
	t.Helper()
	o.createPod(t, name, node, script, script != "")
	o.awaitOutput(t, "kubectl wait --for condition=Ready --timeout 1m pod/"+name)
	o.awaitPod(t, name)
}

func (o operator) createPod(t *testing.T, name, node, script string, privileged bool) {
	t.Helper()
	type object = map[string]any
	container := object{"name": "main", "image": cluster.DemoImage}
	spec := object{"nodeSelector": object{"kubernetes.io/hostname": node}, "containers": []object{container}}
	if script != "" {
		container["command"] = []string{"sh", "-c", script}
	}
	if privileged {
		container["securityContext"] = object{"privileged": true}
		container["volumeMounts"] = []object{{"name": "node", "mountPath": "/node"}}
		spec["hostPID"] = true
		spec["volumes"] = []object{{"name": "node", "hostPath": object{"path": "/"}}}
	}
	manifest, err := json.Marshal(object{"apiVersion": "v1", "kind": "Pod", "metadata": object{"name": name}, "spec": spec})
	must(t, err)
	o.awaitOutput(t, "kubectl get serviceaccount default")
	o.Metroctl(t, "--timeout 5m kubectl create --validate=false --filename", cluster.File(t, "pod.json", string(manifest)))
}

// awaitPod does not go by a pod's status, which can outlive a boot.
func (o operator) awaitPod(t *testing.T, name string) {
	t.Helper()
	o.awaitOutput(t, "kubectl exec "+name+" -- hostname", name)
}

func (o operator) podField(t *testing.T, name, path string) string {
	t.Helper()
	return o.awaitOutput(t, "kubectl get pod "+name+" --output jsonpath={"+path+"}")
}

// clock returns the time of a node's last log entry.
func (o operator) clock(node string) (time.Time, error) {
	entry, err := cluster.Get[pb.LogEntry](o.Cluster, "node logs --tail 1", node)
	if err == nil && entry.GetTime() == nil {
		err = errors.New("the entry has no time")
	}
	return entry.GetTime().AsTime(), err
}

// slowToStop is a pod's script that takes 10 s to end, and then tells the machine's console.
const (
	slowToStop  = `trap 'sleep 10; echo ` + podFinished + ` >/dev/ttyS0; exit' TERM; sleep 1d & wait`
	podFinished = "the pod has finished"
)
