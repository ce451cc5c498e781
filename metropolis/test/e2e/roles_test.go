package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

func controlPlane() []string {
	return []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"}
}

func (s *singleNode) cycleController(t *testing.T) {
	objects := s.objects(t)
	check := undisturbed(t, s.node, "metropolis-node", "etcd", "containerd", "kubelet", "kube-proxy")

	s.Metroctl(t, "node remove role kc node-1")
	processes, err := s.node.Processes()
	must(t, err)
	for _, p := range processes {
		if strings.HasPrefix(p.Program, "kube-") && p.Program != "kube-proxy" {
			t.Errorf("%s still runs", p.Program)
		}
	}
	contains(t, s.Refusal(t, "kubectl get nodes"), "no node is a KubernetesController")
	must(t, s.demo.Reach(s.node.Init()))

	t.Log("The cause of a role that keeps crashing is named, with no wait for the timeout.")
	settings := s.Metroctl(t, "cluster config get")
	s.Metroctl(t, "cluster config set", cluster.File(t, "cluster.yaml", strings.Replace(settings, "apiserver: []", "apiserver: [--tls-min-version=none]", 1)))
	contains(t, s.Refusal(t, "node add role control-plane node-1"), "apiserver keeps failing", "metroctl node logs node-1")
	s.Metroctl(t, "cluster config set --yes", cluster.File(t, "cluster.yaml", settings))

	s.Metroctl(t, "node add role kc node-1")
	cluster.Equal(t, "the objects", s.objects(t), objects)
	cluster.Equal(t, "the pod", s.AwaitPod(t, "app=demo"), s.demo)
	check()
}

func (s *singleNode) removeWorker(t *testing.T) {
	check := undisturbed(t, s.node, controlPlane()...)
	contains(t, strings.Join(s.workerRemains(t), "\n"), "mount ", "link ", "rule ", "cgroup ")
	s.Metroctl(t, "node remove role kw node-1")
	// Without the cordon, the evicted pod's replacement would have come to this node too.
	cluster.Equal(t, "the node's pods", s.Kubectl(t, "get pods --field-selector spec.nodeName=node-1 -o name"), "")
	s.Kubectl(t, "wait --for=delete node/node-1")
	s.checkWorkerIsGone(t)
	s.Metroctl(t, "node remove role kw node-1")
	cluster.Eventually(t, "the worker's goroutines to end", func() error {
		profile := s.goroutines(t)
		// The package dns also has a half that the controller runs.
		for _, part := range []string{"kubernetes/worker", "dynamicClientCert", "builtin/dns.serve", "builtin/dns.redirectService", "coredns"} {
			if strings.Contains(profile, part) {
				return fmt.Errorf("one is in %s", part)
			}
		}
		return nil
	})
	check()
}

func (s *singleNode) addWorker(t *testing.T) {
	check := undisturbed(t, s.node, controlPlane()...)
	s.Metroctl(t, "node add role kw node-1")
	cluster.Equal(t, "cordoned", cordoned(t, s.Cluster, "node-1"), false)
	s.demo = s.AwaitPod(t, "app=demo")
	check()
}

func (s *singleNode) forceRemoval(t *testing.T) {
	s.Kubectl(t, "create poddisruptionbudget keep-one --selector app=demo --min-available 1")
	contains(t, s.Refusal(t, "node remove role kw node-1 --timeout 4s"), s.demo.Name, "keep-one", "--force")
	cluster.Equal(t, "the roles", s.Record(t, "node-1").GetRoles().GetKubernetesWorker() != nil, true)
	cluster.Equal(t, "cordoned", cordoned(t, s.Cluster, "node-1"), false)
	cluster.Equal(t, "the pod", s.AwaitPod(t, "app=demo"), s.demo)

	contains(t, s.Warnings(t, "node remove role kw node-1 --force"), "keep-one", "deleting it")
	s.checkWorkerIsGone(t)
	s.Kubectl(t, "delete poddisruptionbudget keep-one")
	s.addWorker(t)
}

// keeper is a DaemonSet so that a drain leaves it running. Its subPath makes the kubelet mount the
// volume on the node as well, where it can be kept busy.
const keeper = `
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: keeper}
spec:
  selector: {matchLabels: {app: keeper}}
  template:
    metadata: {labels: {app: keeper}}
    spec:
      containers:
        - name: keeper
          image: ` + cluster.DemoImage + `
          volumeMounts: [{name: data, mountPath: /data, subPath: kept}]
      volumes:
        - name: data
          hostPath: {path: /var/keeper, type: DirectoryOrCreate}
`

func (s *singleNode) removeWorkerWhileBusy(t *testing.T) {
	s.Kubectl(t, "apply --filename", cluster.File(t, "keeper.yaml", keeper))
	s.AwaitPod(t, "app=keeper")
	s.Kubectl(t, "exec daemonset/keeper -- sh -c", "echo precious >/data/note")
	paths, err := filepath.Glob(s.node.Path("/var/lib/kubelet/pods/*/volume-subpaths/data/keeper/*/note"))
	must(t, err)
	cluster.Equal(t, "the volume's mounts", len(paths), 1)
	busy, err := os.Open(paths[0])
	must(t, err)
	defer busy.Close()

	s.Metroctl(t, "node remove role kw node-1 --no-wait")
	s.AwaitService(t, "node-1", "roleserver.worker", "name the busy volume", func(service *pb.ServiceStatus) bool {
		return cluster.Contains(service.GetLastError(), "volume-subpaths", "busy") == nil
	})
	if s.Record(t, "node-1").GetStatus().GetRunning().GetKubernetesWorker() == nil {
		t.Error("the role is reported gone while its volume is still mounted")
	}

	must(t, busy.Close())
	s.Metroctl(t, "node remove role kw node-1")
	s.checkWorkerIsGone(t)
	s.addWorker(t)
	s.AwaitPod(t, "app=keeper")
	cluster.Equal(t, "the volume's data", s.Kubectl(t, "exec daemonset/keeper -- cat /data/note"), "precious\n")
}

func (s *singleNode) checkWorkerIsGone(t *testing.T) {
	t.Helper()
	runsOnly(t, s.node, controlPlane()...)
	if left := s.workerRemains(t); len(left) > 0 {
		t.Errorf("the worker has left %q", left)
	}
}

var (
	workerMount = regexp.MustCompile(` /(var/lib/(kubelet|containerd)|run/(containerd|netns))/\S+`)
	workerTable = regexp.MustCompile(`kube-proxy|cni_hostport|metropolis-apiproxy`)
)

// workerRemains lists the mounts, links, rules and cgroups that the worker has in the node.
func (s *singleNode) workerRemains(t *testing.T) (found []string) {
	add := func(kind string, names ...string) {
		for _, name := range names {
			found = append(found, kind+" "+name)
		}
	}
	mounts, err := os.ReadFile(s.node.Path("/proc/1/mounts"))
	must(t, err)
	add("mount", workerMount.FindAllString(string(mounts), -1)...)
	add("rule", workerTable.FindAllString(s.node.Nft(t, "list tables"), -1)...)
	must(t, s.node.Init().InNetwork(func() error {
		links, err := net.Interfaces()
		for _, link := range links {
			if strings.HasPrefix(link.Name, "veth") {
				add("link", link.Name)
			}
		}
		return err
	}))
	for _, pattern := range []string{"/sys/fs/cgroup/kubepods", "/sys/fs/cgroup/*/kubepods"} {
		groups, err := filepath.Glob(s.node.Path(pattern))
		must(t, err)
		add("cgroup", groups...)
	}
	return found
}
