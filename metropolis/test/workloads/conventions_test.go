package workloads

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/test/internal/cluster"
)

// conventions is a cluster of two workers, on which charts find what they assume of any other.
type conventions struct {
	*cluster.Cluster
	client cluster.Pod // on node-2
}

func TestConventions(t *testing.T) {
	s := conventions{Cluster: cluster.New(t)}
	s.Up(t, "--nodes 2 --config "+cluster.File(t, "cluster.yaml", clusterFile))
	s.client = s.RunPod(t, "client", "node-2")
	t.Run("metrics", s.metrics)
	t.Run("kube-dns", s.kubeDNS)
	t.Run("hostPort", s.hostPort)
	t.Run("host paths", s.hostPaths)
	t.Run("users", s.users)
	t.Run("load balancers", s.loadBalancers)
	t.Run("prometheus", s.prometheus)
	t.Run("archives", s.archives)
	t.Run("settings", s.settings)
	t.Run("later workers", s.laterWorkers)
}

// apply makes objects that last until the step ends.
func (s conventions) apply(t *testing.T, manifest string, args ...any) {
	t.Helper()
	file := cluster.File(t, "objects.yaml", "---\n"+strings.ReplaceAll(fmt.Sprintf(manifest, args...), "\t", " "))
	s.Kubectl(t, "apply --filename", file)
	t.Cleanup(func() { s.Kubectl(t, "delete --ignore-not-found --now --wait=false --filename", file) })
}

// awaitOutput repeats a kubectl command until it succeeds and prints all the parts.
func (s conventions) awaitOutput(t *testing.T, command string, parts ...string) {
	t.Helper()
	cluster.Eventually(t, command, func() error {
		output, err := s.TryKubectl(command)
		return cmp.Or(err, cluster.Contains(output, parts...))
	})
}

// run runs a script in a pod with more of its spec and of its container, and returns what that printed.
func (s conventions) run(t *testing.T, name, spec, container, script string) string {
	t.Helper()
	s.apply(t, `{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {restartPolicy: Never, %s,
		containers: [{name: c, image: %q, command: [sh, -ec, %q], %s}]}}`, name, spec, cluster.DemoImage, script, container)
	cluster.Eventually(t, name+" to end", func() error {
		if phase := s.Kubectl(t, "get pod --output jsonpath={.status.phase}", name); phase != "Succeeded" && phase != "Failed" {
			return errors.New(s.Kubectl(t, "events --for", "pod/"+name))
		}
		return nil
	})
	return s.Kubectl(t, "logs", name)
}

const lookup = "exec client -- nslookup -type=a "

func (s conventions) kubeDNS(t *testing.T) {
	const api = "kubernetes.default.svc.cluster.local. "
	s.awaitOutput(t, lookup+api+"kube-dns.kube-system.svc.cluster.local", "10.224.0.10", "Address: 10.224.0.1\n")
	awaitOpen(t, "a pod", s.client.Process.Dial, "10.224.0.10:53")
	awaitOpen(t, "a node", s.Node(t, "node-2").Init().Dial, "10.224.0.10:53")

	// One that the user has made their own is left to kube-proxy.
	s.Kubectl(t, "patch --namespace kube-system service kube-dns --patch", `{"spec": {"selector": {"app": "own"}}}`)
	cluster.Eventually(t, "the redirection to end", func() error {
		if connect(s.client.Process.Dial, "10.224.0.10:53") == nil {
			return errors.New("the built-in server still answers")
		}
		return nil
	})
	s.Kubectl(t, "delete --namespace kube-system service kube-dns --wait=false")
	s.awaitOutput(t, lookup+api+"10.224.0.10", "Address: 10.224.0.1\n")
}

func (s conventions) hostPort(t *testing.T) {
	s.apply(t, `{apiVersion: v1, kind: Pod, metadata: {name: greedy, labels: {name: greedy}}, spec: {nodeName: node-2, containers: [{name: c, image: %q, ports: [
		{containerPort: 8080, hostPort: 53}, {containerPort: 8080, hostPort: 53, protocol: UDP},
		{containerPort: 8080, hostPort: 6445}, {containerPort: 8080, hostPort: 10248}]}]}}`, cluster.DemoImage)
	s.AwaitPod(t, "name=greedy")
	node := s.Node(t, "node-2")
	name, err := node.Init().Get("http://" + ports.On(node.Address.String(), 53) + "/hostname")
	cluster.Must(t, cmp.Or(err, cluster.Contains(name, "greedy")))
	cluster.MustContain(t, s.Kubectl(t, lookup+"kubernetes.default.svc.cluster.local."), "10.224.0.1")
	health, err := node.Init().Get("http://127.0.0.1:10248/healthz")
	cluster.Must(t, cmp.Or(err, cluster.Contains(health, "ok")))
}

func (s conventions) hostPaths(t *testing.T) {
	var volumes, mounts []string
	for kind, paths := range map[string]string{
		"File": "/etc/localtime /etc/machine-id /etc/os-release /etc/passwd /etc/group /etc/resolv.conf /etc/timezone /usr/share/zoneinfo/Asia/Shanghai",
		"Directory": "/boot /usr/src /lib/modules /etc/ssl/certs /var/log/pods /var/lib/docker/containers /run/udev /etc/udev /lib/udev " +
			"/var/lib/kubelet/plugins_registry /var/lib/kubelet/pods /etc/cni/net.d /opt/cni/bin /sys/fs/cgroup",
		"Socket":            "/run/containerd/containerd.sock /var/run/containerd/containerd.sock /var/run/nri/nri.sock",
		"FileOrCreate":      "/run/xtables.lock",
		"DirectoryOrCreate": "/opt/local-path-provisioner /var/lib/longhorn /etc/kubernetes/secrets-store-csi-providers /etc/iscsi /data/x /home/x /usr/local/x",
		"":                  "/etc/redhat-release /etc/apt /etc/pki /etc/selinux /var/log/journal /run/promtail",
	} {
		for path := range strings.FieldsSeq(paths) {
			volumes = append(volumes, fmt.Sprintf("{name: v%d, hostPath: {path: %s, type: %q}}", len(mounts), path, kind))
			mounts = append(mounts, fmt.Sprintf("{name: v%d, mountPath: /m/%d}", len(mounts), len(mounts)))
		}
	}
	output := s.run(t, "host",
		"securityContext: {runAsUser: 1000}, volumes: [{name: root, hostPath: {path: /}}, "+strings.Join(volumes, ", ")+"]",
		"volumeMounts: [{name: root, mountPath: /host, mountPropagation: HostToContainer}, "+strings.Join(mounts, ", ")+"]",
		"head -c 4 /host/etc/localtime; wc -c </host/etc/machine-id; ls /host/bin/sh || echo no shell")
	cluster.MustContain(t, output, "TZif", "33", "no shell")
	if err := os.WriteFile(s.Node(t, "node-1").Path("/etc/added"), nil, 0o600); !errors.Is(err, unix.EROFS) {
		t.Errorf("writing to the node's /etc: got %v", err)
	}
}

func (s conventions) users(t *testing.T) {
	s.apply(t, `{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: open}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}`)
	output := s.run(t, "writer", "securityContext: {runAsUser: 1000, runAsGroup: 1000}, volumes: [{name: v, persistentVolumeClaim: {claimName: open}}]",
		"volumeMounts: [{name: v, mountPath: /whole}, {name: v, mountPath: /part, subPath: part}]", "touch /whole/a /part/b; echo $(ls -A /whole)")
	cluster.Equal(t, "what the volume holds", strings.TrimSpace(output), "a part")

	mapping := strings.Fields(s.run(t, "mapped", "hostUsers: false", "", "cat /proc/self/uid_map"))
	if len(mapping) != 3 || mapping[1] == "0" || mapping[2] != "65536" {
		t.Errorf("the pod's users are mapped as %q", mapping)
	}
}

func (s conventions) loadBalancers(t *testing.T) {
	const address = "10.147.100.205"
	const service = `{apiVersion: v1, kind: Service, spec: {type: LoadBalancer, selector: {name: client}, ports: [{port: 80, targetPort: 8080, protocol: %s}]},
		metadata: {name: %s, annotations: {metallb.io/allow-shared-ip: one, metallb.universe.tf/loadBalancerIPs: ` + address + `}}}`
	s.apply(t, service, "UDP", "udp")
	s.apply(t, service, "TCP", "tcp")
	s.awaitOutput(t, "get services udp tcp --output jsonpath={..ingress[0].ip}", address+" "+address)

	for excluded, other := range map[string]string{"node-1": "node-2", "node-2": "node-1"} {
		s.Kubectl(t, "label node", excluded, corev1.LabelNodeExcludeBalancers+"=")
		cluster.Eventually(t, other+" to hold the address", func() error {
			_, err := holderOf(t, s.Cluster, address, other)
			return err
		})
		s.Kubectl(t, "label node", excluded, corev1.LabelNodeExcludeBalancers+"-")
	}

	const annotate = "annotate --overwrite service tcp " + corev1.AnnotationLoadBalancerSourceRangesKey
	s.Kubectl(t, annotate+"=192.0.2.0/24")
	cluster.Eventually(t, "the host to be shut out", func() error { return dropped(fromOutside, address+":80") })
	s.Kubectl(t, annotate+"=192.0.2.0/24,10.147.100.1/32")
	awaitOpen(t, "the host", fromOutside, address+":80")
	s.Kubectl(t, annotate+"=192.0.2.0/33")
	s.awaitOutput(t, "events --for service/tcp", "SourceRangesRefused", "192.0.2.0/33")
	awaitOpen(t, "the host", fromOutside, address+":80")
}

// settings changes all at once, since each change waits for every node.
func (s conventions) settings(t *testing.T) {
	for flag, want := range map[string]string{"--max-podz=3": "did you mean --max-pods?", "--max-pods=500": "253 addresses"} {
		file := cluster.File(t, "cluster.yaml", clusterFile+"extraArgs: {kubelet: ["+flag+"]}")
		cluster.MustContain(t, s.Refusal(t, "cluster config set", file), "cluster.yaml:4", want)
	}
	r := startRegistry(t, s.Cluster)
	setSettings(t, s.Cluster, clusterFile+fmt.Sprintf(`
builtins: {metrics: False}
dns:
  hosts: [{name: git.example.com, addresses: [192.0.2.20]}]
registries:
  - {host: "*", mirrors: ["https://%[1]s/"]}
  - {host: %[1]q, ca: %[2]q, username: %[3]s, password: %[4]q}
extraArgs:
  kubelet: [--cpu-manager-policy=static, --reserved-cpus=0]
  kubeProxy: ["--healthz-bind-address=0.0.0.0:10256"]
`, r.host(), r.ca, registryUser, registryPassword))

	cluster.MustContain(t, s.Kubectl(t, lookup+"git.example.com."), "192.0.2.20")
	checkpoint, err := os.ReadFile(s.Node(t, "node-2").Path("/var/lib/kubelet/cpu_manager_state"))
	cluster.Must(t, cmp.Or(err, cluster.Contains(string(checkpoint), `"policyName":"static"`)))
	awaitOpen(t, "an outside balancer", fromOutside, ports.On(s.Node(t, "node-2").Address.String(), ports.KubeProxyHealth))
	if _, err := s.TryKubectl("get --raw /apis/metrics.k8s.io/v1beta1/nodes"); err == nil || !strings.Contains(err.Error(), "NotFound") {
		t.Errorf("the metrics API is off, and answers %v", err)
	}

	// One pod pulls more at once than the kubelet's default allows.
	r.push(t, "team/app:1", newImage(t, s.Cluster))
	var volumes, mounts []string
	for i := range 24 {
		volumes = append(volumes, fmt.Sprintf("{name: v%d, image: {reference: registry-%d.test/team/app:1}}", i, i))
		mounts = append(mounts, fmt.Sprintf("{name: v%d, mountPath: /m/%d}", i, i))
	}
	cluster.MustContain(t, s.run(t, "puller", "volumes: ["+strings.Join(volumes, ", ")+"]", "volumeMounts: ["+strings.Join(mounts, ", ")+"]", "ls /m/23"), "usr")
	if events := s.Kubectl(t, "events --for pod/puller"); strings.Contains(events, "Failed") {
		t.Errorf("a pull failed:\n%s", events)
	}
}
