package daytwo

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// teammate runs commands in a context of their own, which has their name.
type teammate struct {
	*cluster.Cluster
	name string
}

func (m teammate) does(t *testing.T, words string, args ...string) string {
	t.Helper()
	return m.Metroctl(t, "--context "+m.name+" "+words, args...)
}

func (m teammate) cannot(t *testing.T, cause, words string, args ...string) {
	t.Helper()
	_, err := m.TryMetroctl("--context "+m.name+" "+words, args...)
	if err == nil {
		t.Fatalf("%s may run %s %q", m.name, words, args)
	}
	contains(t, err.Error(), cause)
}

// follows starts a command that prints without end. Once it has begun to, follows returns a
// function that waits for it to fail, and returns its stderr.
func (m teammate) follows(t *testing.T, words string) func() string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), m.Patience)
	t.Cleanup(cancel)
	cmd := m.MetroctlCommand(ctx, "--context "+m.name+" "+words)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	must(t, err)
	return func() string {
		_, _ = io.Copy(io.Discard, stdout)
		if cmd.Wait() == nil {
			t.Errorf("%s ended with no error", words)
		}
		return stderr.String()
	}
}

// team is a cluster of a controller and a worker, with a user of each role beside the owner.
type team struct {
	*cluster.Cluster
	ann, olga, vic teammate
}

func testUsers(t *testing.T, c *cluster.Cluster) {
	c.Metroctl(t, "local up --nodes 2")
	c.Metroctl(t, "node add role kw node-2")
	s := team{c, teammate{c, "ann"}, teammate{c, "olga"}, teammate{c, "vic"}}
	step(t, "each invitation makes one user", s.invite)
	step(t, "a viewer reads all but Secrets", s.view)
	step(t, "an operator runs workloads", s.runWorkloads)
	step(t, "a developer does so in their namespaces, and has nothing else", s.develop)
	step(t, "an operator has no admin's command", s.refuseCommands)
	step(t, "an operator makes nothing privileged", s.refuseObjects)
	step(t, "what is stronger closes its namespace", s.closeNamespaces)
	step(t, "an operator drains and reboots", s.drainAndReboot)
	step(t, "a revoked admin is refused everywhere", s.revoke)
	step(t, "the events say who did what", s.recount)
	step(t, "a node knows the users with no quorum", s.loseQuorum)
}

func (s team) invite(t *testing.T) {
	contains(t, s.Refusal(t, "user revoke owner --yes"), "last admin")
	invitation := s.Metroctl(t, "user add olga --role operator")
	contains(t, s.Refusal(t, "context import", invitation), "--name")
	for range 2 {
		contains(t, s.Metroctl(t, "context import --name olga", invitation), "olga with the role operator")
	}
	contains(t, s.Refusal(t, "context import --name second", invitation), "was used")

	s.Metroctl(t, "context use local")
	s.Metroctl(t, "context import --name ann", cluster.File(t, "ann.txt", "\ufeff"+s.Metroctl(t, "user add ann --role admin")+"\r\n"))
	s.Metroctl(t, "context import --name first", s.ann.does(t, "user add vic --role viewer"))
	s.Metroctl(t, "context import --name vic", cluster.File(t, "vic.json", s.Metroctl(t, "context export first")))
	s.Metroctl(t, "context use local")
	contains(t, strings.Join(strings.Fields(s.Metroctl(t, "user list")), " "), "ann admin", "olga operator", "owner admin", "vic viewer")
}

func (s team) view(t *testing.T) {
	s.Kubectl(t, "create secret generic password --from-literal a=b")
	contains(t, s.vic.does(t, "kubectl auth whoami"), " vic", "metropolis:viewers")
	contains(t, s.vic.does(t, "kubectl get nodes"), "node-2")
	cluster.Eventually(t, "Kubernetes to fill in its role view", func() error {
		_, err := s.TryMetroctl("--context vic kubectl get pods,configmaps --all-namespaces")
		return err
	})
	s.vic.does(t, "node logs node-2 --tail 1")
	s.vic.cannot(t, "forbidden", "kubectl get secret password")
	s.vic.cannot(t, "forbidden", "kubectl create configmap mine")
	s.vic.cannot(t, "needs the role operator", "node remove role kw node-2")
	s.vic.cannot(t, "needs the role operator", "node reboot node-2")
}

func (s team) runWorkloads(t *testing.T) {
	s.olga.does(t, "kubectl create namespace shop")
	s.olga.does(t, "kubectl -n shop create deployment web --image", cluster.DemoImage)
	s.olga.does(t, "kubectl -n shop expose deployment web --port 8080")
	s.olga.does(t, "kubectl apply -f", cluster.File(t, "claim.yaml", `{apiVersion: v1, kind: PersistentVolumeClaim,
  metadata: {name: data, namespace: shop}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}`))
	s.olga.does(t, "kubectl -n shop rollout status deployment/web")
	contains(t, s.olga.does(t, "kubectl -n shop exec deployment/web -- hostname"), "web-")
	s.olga.does(t, "kubectl get secret password")
}

func (s team) develop(t *testing.T) {
	dana := teammate{s.Cluster, "dana"}
	invitation := s.Metroctl(t, "user add dana --role developer --namespace shop,kube-system")
	contains(t, s.Metroctl(t, "context import --name dana", invitation), "dana with the role developer in kube-system, shop")
	s.Metroctl(t, "context use local")

	dana.does(t, "kubectl -n shop apply -f", cluster.File(t, "secret.yaml", "{apiVersion: v1, kind: Secret, metadata: {name: own}}"))
	contains(t, dana.does(t, "kubectl -n shop exec deployment/web -- hostname"), "web-")
	contains(t, s.Kubectl(t, "-n shop get secrets --kubeconfig", cluster.File(t, "dana", dana.does(t, "kubeconfig -"))), "own")
	for words, cause := range map[string]string{
		"kubectl get secret password":                                     "give --namespace as one of kube-system, shop",
		"kubectl get pods -A":                                             "only within their namespaces",
		"kubectl get nodes":                                               "only within their namespaces",
		"kubectl delete namespace shop":                                   "may not change or delete",
		"kubectl -n kube-system get secrets":                              "closed to operators",
		"kubectl -n shop run p --privileged --image " + cluster.DemoImage: "privileged (",
		"node list":          "dana has the role developer",
		"node logs node-1":   "dana has the role developer",
		"cluster config get": "dana has the role developer",
	} {
		dana.cannot(t, cause, words)
	}
}

func (s team) refuseCommands(t *testing.T) {
	for _, words := range []string{
		"node add role cm node-2", "node remove role kc,kw node-1", "node delete node-2 --yes", "node reset node-2 --wipe-only --yes",
		"node poweroff node-2", "node label node-2 a=b", "ticket create", "user add eve --role viewer", "user revoke ann",
		"debug kubeconfig node-1", "debug pprof node-2 heap",
	} {
		s.olga.cannot(t, "olga has the role operator, and this needs the role admin", words)
	}
}

func (s team) refuseObjects(t *testing.T) {
	for words, cause := range map[string]string{
		"run p --privileged --image " + cluster.DemoImage:                                     "privileged (",
		`-n shop patch deployment web -p {"spec":{"template":{"spec":{"hostNetwork":true}}}}`: "hostNetwork=true",
		"label node node-2 a=b": "only cordon",
		"label namespace shop pod-security.kubernetes.io/enforce=privileged": "cannot patch",
		"create namespace kube-mine":                                         "closed to operators",
		"-n kube-system create configmap mine":                               "closed to operators",
		"get secrets --all-namespaces":                                       "one namespace at a time",
		"-n shop create rolebinding mine --clusterrole view --user olga":     "cannot create",
		"get --raw /api/v1/nodes/node-2/proxy/pods":                          "nodes/proxy",
		"get pods --as owner":                                                "cannot impersonate",
	} {
		s.olga.cannot(t, cause, "kubectl "+words)
	}
	pod := strings.TrimSpace(s.olga.does(t, "kubectl -n shop get pods -o name"))
	s.olga.cannot(t, "privileged (", "kubectl -n shop debug --profile sysadmin --image", cluster.DemoImage, pod)
	s.olga.cannot(t, "cannot create", "kubectl create -f", cluster.File(t, "volume.yaml", `{apiVersion: v1, kind: PersistentVolume,
  metadata: {name: host}, spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: /var/empty}}}`))
}

func (s team) closeNamespaces(t *testing.T) {
	awaitClosed := func(namespace, cause string) {
		cluster.Eventually(t, namespace+" to close", func() error {
			_, err := s.TryMetroctl("--context olga kubectl get secrets -n", namespace)
			return cluster.Contains(fmt.Sprint(err), cause)
		})
	}
	s.Kubectl(t, "create namespace robots")
	s.Kubectl(t, "-n robots create serviceaccount robot")
	s.Kubectl(t, "create clusterrolebinding robot --clusterrole cluster-admin --serviceaccount robots:robot")
	awaitClosed("robots", "the binding robot")
	s.olga.cannot(t, "closed to operators", "kubectl -n robots create token robot")

	s.Kubectl(t, "run agent --image", cluster.DemoImage, "--overrides",
		`{"spec": {"hostIPC": true, "terminationGracePeriodSeconds": 1, "nodeSelector": {"kubernetes.io/hostname": "node-2"}}}`)
	s.AwaitPod(t, "run=agent")
	awaitClosed("default", "its Pod agent")
	s.olga.cannot(t, "closed to operators", "kubectl exec agent -- hostname")
	s.olga.cannot(t, "closed to operators", "kubectl debug agent --profile restricted --image", cluster.DemoImage)
	s.olga.does(t, "kubectl logs agent")
}

func (s team) drainAndReboot(t *testing.T) {
	s.olga.does(t, "node remove role kw node-2")
	cluster.Equal(t, "the pods left in the closed namespace", s.Kubectl(t, "get pods -o name"), "")
	s.olga.does(t, "node reboot node-2")
}

func (s team) revoke(t *testing.T) {
	own := cluster.File(t, "own", s.ann.does(t, "kubeconfig -"))
	debug := cluster.File(t, "debug", s.ann.does(t, "debug kubeconfig node-1"))
	for _, kubeconfig := range []string{own, debug} {
		s.Kubectl(t, "get secrets --kubeconfig", kubeconfig)
	}
	logs, events := s.ann.follows(t, "node logs node-2 -f"), s.ann.follows(t, "cluster events -f")
	s.Kubectl(t, "run talker --image", cluster.DemoImage, "--", "sh", "-c", "httpd -p 8080; while sleep 0.2; do echo more; done")
	s.Kubectl(t, "wait pod/talker --for condition=Ready")
	var streams []*stream
	for _, words := range []string{"get secrets --watch", "logs talker --follow", "attach talker", "port-forward talker :8080", "exec talker -- top -b"} {
		streams = append(streams, openStream(t, s.Cluster, "--kubeconfig "+debug+" "+words))
	}
	bystander := openStream(t, s.Cluster, "get secrets --watch")

	const gone = `this key is no longer "ann"'s`
	s.Metroctl(t, "user revoke ann")
	s.Kubectl(t, "create secret generic afterwards")
	for _, stream := range streams {
		stream.endsWithout(t, "afterwards")
	}
	bystander.delivers(t, "afterwards")
	s.Kubectl(t, "delete pod talker --now")
	for _, kubeconfig := range []string{own, debug} {
		_, err := s.TryKubectl("get secrets --kubeconfig", kubeconfig)
		contains(t, fmt.Sprint(err), "Forbidden", gone)
	}
	for _, words := range []string{"node list", "node logs node-1", "debug tree node-2", "kubectl get pods"} {
		s.ann.cannot(t, gone, words)
	}
	contains(t, logs(), gone)
	contains(t, events(), gone)
	s.Metroctl(t, "user revoke ann")
	contains(t, s.Refusal(t, "user revoke nan"), "no user nan")
}

func (s team) recount(t *testing.T) {
	cluster.Eventually(t, "the events", func() error {
		events, err := cluster.List[pb.Event](s.Cluster, "--context vic cluster events")
		if err != nil {
			return err
		}
		var lines []string
		for _, e := range events {
			lines = append(lines, e.GetUser()+"/"+e.GetNodeName()+": "+e.GetMessage())
		}
		return cluster.Contains(strings.Join(lines, "\n"),
			"/node-1: its curator is the leader", "/node-2: it has joined", "ann/: InviteUser name=vic role=viewer", "ann/node-1: GetKubeconfig",
			"olga/node-2: UpdateNodeRoles kubernetes_worker=false", "olga/: StartOperation kind=reboot", "subject=node-2", "owner/: RevokeUser name=ann")
	})
	t.Log(s.Metroctl(t, "cluster events"))
}

func (s team) loseQuorum(t *testing.T) {
	s.Metroctl(t, "local kill node-1")
	address := s.Node(t, "node-2").Address.String()
	s.olga.does(t, "node reboot", address)
	s.vic.does(t, "debug tree", address)
	s.vic.cannot(t, "needs the role operator", "node reboot", address)
	s.ann.cannot(t, "no longer", "debug tree", address)
}
