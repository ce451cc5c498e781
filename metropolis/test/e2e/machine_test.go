package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/test/internal/cluster"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// slowPod needs 10 seconds to stop, and then the cluster's DNS.
const slowPod = `
apiVersion: v1
kind: Pod
metadata: {name: slow}
spec:
  nodeName: %s
  volumes: [{name: out, hostPath: {path: /var/slow, type: DirectoryOrCreate}}]
  containers:
    - name: slow
      image: %s
      volumeMounts: [{name: out, mountPath: /out}]
      readinessProbe: {exec: {command: [test, -e, /out/started]}, periodSeconds: 1}
      command:
        - sh
        - -c
        - |
          trap 'sleep 10; nslookup kubernetes.default.svc.cluster.local >/out/finished; exit' TERM
          touch /out/started
          sleep 1000000 & wait
`

type machines struct{ *cluster.Cluster }

func TestMachineCommands(t *testing.T) {
	s := machines{cluster.New(t)}
	s.Up(t, "--nodes 3 --controllers 3")

	step(t, "a reboot lets a pod finish, and hands over the lead", s.reboot)
	step(t, "an operation outlives metroctl, and can be paused, resumed and aborted", s.steer)
	step(t, "every node reboots in turn, and no request fails", s.rebootAll)
	step(t, "a network that loses contact reverts", s.loseContact)
	step(t, "a new address is kept", s.readdress)
	step(t, "poweroff stops a node, and guards the quorum", s.powerOff)
	step(t, "a node shows its logs before it enrols", s.applicant)
}

func (s machines) reboot(t *testing.T) {
	node := s.Node(t, s.AwaitMembers(t, "node-1", "node-2", "node-3").Raft)
	s.Kubectl(t, "apply --filename", cluster.File(t, "slow.yaml", fmt.Sprintf(slowPod, node.Name, cluster.DemoImage)))
	s.Kubectl(t, "wait --for condition=Ready --timeout 2m pod/slow")

	began := time.Now()
	contains(t, s.Metroctl(t, "node reboot", node.Name), "has rebooted")
	finished, err := os.ReadFile(node.Disk("/var/slow/finished"))
	must(t, err)
	contains(t, string(finished), "10.224.0.1\n")
	node.AwaitConsole(t, "health=stopping", "pods to stop",
		fmt.Sprintf("endpoint=%s ", node.Address), "cluster=local roles=ConsensusMember,KubernetesController,KubernetesWorker health=healthy")
	// A member that is named as successor starts its election at once.
	var logs string
	for _, name := range without([]string{"node-1", "node-2", "node-3"}, node.Name) {
		logs += logsSince(t, s.Cluster, began, name+" roleserver.consensus.etcd")
	}
	contains(t, logs, "received MsgTimeoutNow")
	s.Kubectl(t, "wait --for jsonpath={.status.containerStatuses[0].restartCount}=1 --timeout 2m pod/slow")
	s.Kubectl(t, "delete pod/slow --now")
}

func (s machines) loseContact(t *testing.T) {
	before := s.Metroctl(t, "node config get node-3")
	// No DHCP server is on a local cluster's bridge.
	contains(t, s.Refusal(t, "node config set --revert-after 5s node-3", cluster.File(t, "dhcp.yaml", "network: {}")), "returns to its old network")
	s.Node(t, "node-3").AwaitConsole(t, "DHCP on eth0", "the saved one returns")
	cluster.Eventually(t, "node-3 to answer", func() error {
		after, err := s.TryMetroctl("node config get node-3")
		if err != nil {
			return err
		}
		return cluster.Contains(after, before)
	})
}

func (s machines) readdress(t *testing.T) {
	node := s.Node(t, "node-3")
	to := node.SpareAddress()
	text := strings.ReplaceAll(s.Metroctl(t, "node config get node-3"), node.Address.String()+"/", to.String()+"/")
	contains(t, s.Metroctl(t, "node config set node-3", cluster.File(t, "moved.yaml", text)), "answers at "+to.String())
	cluster.Equal(t, "the saved parameters", s.Metroctl(t, "node config get", to.String()), text)
	cluster.Equal(t, "whether it has its old address", node.Holds(t, node.Address), false)
	s.AwaitMembers(t, "node-1", "node-2", "node-3")
}

func (s machines) powerOff(t *testing.T) {
	contains(t, s.Refusal(t, "node reset --yes node-2"), "local wipe")
	contains(t, s.Metroctl(t, "node poweroff node-2"), "has stopped")
	contains(t, s.Refusal(t, "node reboot node-1"), "no quorum without node-1", "--yes")
	cluster.Eventually(t, "node-2's init to exit", func() error {
		return cluster.Contains(s.Refusal(t, "local freeze node-2"), "is stopped")
	})
	s.awaitCordons(t, "node-2")
	s.Metroctl(t, "local start node-2")
	s.awaitCordons(t, "")
	s.Metroctl(t, "local kill node-2")
}

func (s machines) applicant(t *testing.T) {
	node := s.Reinstall(t, "node-2", "fresh", strings.TrimSpace(s.Metroctl(t, "ticket create")))
	node.AwaitConsole(t, "name=fresh", "waiting=approval")
	contains(t, s.Metroctl(t, "node logs fresh enrol"), "waiting for approval")
	contains(t, s.Warnings(t, "debug tree", node.Address.String()), "nothing proves who it is")

	must(t, storage.Save(node.Disk(storage.ParametersFile), &storedv1.Parameters{}))
	node.Process(t, "metropolis-node").Signal(t, unix.SIGKILL)
	node.AwaitConsole(t, "waiting for an operator")
}
