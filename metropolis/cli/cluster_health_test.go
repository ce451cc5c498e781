package cli

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/cli/internal/health"
	"metropolis.local/metropolis/internal/ports"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *services) GetVitals(ctx context.Context, _ *pb.GetVitalsRequest) (*pb.GetVitalsResponse, error) {
	self, err := s.GetStatus(ctx, nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	self.Node.PodCidr = self.GetNode().GetName()
	for _, member := range self.GetBackends().GetMembers() {
		member.Name, member.Curator = nodeByID(s.nodes, member.GetNodeId()).GetName(), true
	}
	vitals := &pb.Vitals{Asked: timestamppb.Now(), Answered: timestamppb.Now(), PodNetwork: true}
	if s.self.GetSeat() != nil {
		vitals.Etcd = &pb.EtcdVitals{Answers: true, InQuorum: !s.noQuorum, QuotaBytes: 1 << 30}
	}
	return &pb.GetVitalsResponse{Status: self, Vitals: vitals}, err
}

// ProbePodNetwork gets nothing to or from a node that is stuck.
func (s *services) ProbePodNetwork(_ context.Context, request *pb.ProbePodNetworkRequest) (*pb.ProbePodNetworkResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	reply := &pb.ProbePodNetworkResponse{}
	for _, name := range request.GetPodCidrs() {
		reach := pb.Reach_REACH_EVERYTHING
		if s.stuck[name] || s.stuck[s.self.GetName()] {
			reach = pb.Reach_REACH_NOTHING
		}
		reply.Reaches = append(reply.Reaches, reach)
	}
	return reply, nil
}

func (r result) shows(parts ...string) {
	r.t.Helper()
	for _, part := range parts {
		if !strings.Contains(r.stdout, part) {
			r.t.Errorf("metroctl %s: stdout lacks %q:\n%s", r.line, part, r.stdout)
		}
	}
}

func TestHealth(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw", "kw", "kw")
	c.locked(func() { c.nodes[3].State = pb.NodeState_NODE_STATE_NEW })
	c.kill("node-4")
	succeeds(t, "cluster health").prints("The cluster is healthy. Nodes checked: 3.")
	succeeds(t, "cluster health -o json").prints(`{ "healthy": true, "nodes": 3, "findings": [] }`)

	c.locked(func() { c.kube.notReady = map[string]string{"node-3": "PLEG is not healthy"} })
	fails(t, "cluster health").shows("PROBLEM  node-3  (kubernetes)", "PLEG is not healthy")
	c.locked(func() { clear(c.kube.notReady) })

	c.locked(func() { c.stuck["node-2"], c.nodes[2].Status.Version = true, "v2"+rawText+"\nPROBLEM" })
	fails(t, "cluster health").says("not healthy").prints(`
		PROBLEM node-3 (version)
		  it runs version v2\x1b[31m\u009b\u202e\nPROBLEM, and 2 of the nodes run v1
		  Next: ` + "`metroctl cluster update BUNDLE`" + ` brings all nodes to one version
		PROBLEM node-2 (pod network)
		  no pod traffic passes between it and node-1, node-3
		  Next: open UDP port 7838 between them; ` + "`metroctl node logs node-2 podnet`")
}

// The context has never listed the nodes, so the other members are known only to the survivor.
func TestHealthWithoutQuorum(t *testing.T) {
	c := newCluster(t, "cm", "cm", "cm")
	c.locked(func() { c.noQuorum = true })
	c.kill("node-2")
	c.kill("node-3")
	fails(t, "cluster health").shows("etcd has no quorum", "`metroctl cluster recover node-1`", "PROBLEM  node-2  (node)", "PROBLEM  node-3  (node)", "refused")
}

func TestHealthEndsOnTime(t *testing.T) {
	c := newCluster(t, "cm", "kw")
	c.kill("node-2")
	frozen := must(net.Listen("tcp", ports.On(c.address(2), ports.Management)))
	defer frozen.Close()
	fails(t, "cluster health --timeout 3s").shows("time ran out before")
}

func TestInParallel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		began := time.Now()
		inParallel(make([]*health.Node, 5000), surveyWidth, func(*health.Node) {
			calls.Add(1)
			time.Sleep(5 * time.Second) // as long as it takes to give up a dial
		})
		if took := time.Since(began); calls.Load() != 5000 || took != 100*time.Second || took > surveyTimeout {
			t.Errorf("%d calls took %s", calls.Load(), took)
		}
	})
}

func readBundle(t *testing.T, path string) map[string]string {
	t.Helper()
	file := must(os.Open(path))
	defer file.Close()
	files := map[string]string{}
	for archive := tar.NewReader(must(gzip.NewReader(file))); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		name, data := strings.TrimPrefix(must(header, err).Name, "metropolis-support/"), must(io.ReadAll(archive))
		if strings.HasSuffix(name, ".json") && !json.Valid(data) {
			t.Errorf("%s is not JSON:\n%s", name, data)
		}
		files[name] = string(data)
	}
}

func TestSupport(t *testing.T) {
	const secret = "planted-secret"
	c := newCluster(t, "cm,kc", "kw", "kw")
	c.kill("node-3")
	c.locked(func() {
		c.nodes[1].Name = "../node-2"
		c.nodes[0].Status.Version = "quotes-" + secret + "-1"
		c.kube.pods = []corev1.Pod{{
			ObjectMeta: metav1.ObjectMeta{Name: "web", Annotations: map[string]string{"applied": secret}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Args: []string{secret}, Env: []corev1.EnvVar{{Name: "A", Value: secret + "-1"}}}}},
			Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{
				State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: "OOMKilled", Message: secret}},
			}}},
		}}
	})
	dir := t.TempDir()
	path := filepath.Join(dir, "support.tar.gz")
	succeeds(t, "cluster support", path).prints("Wrote "+path+".").says("nodes/node-3 is missing", "nodes/node-1/kernel.txt is missing")
	files := readBundle(t, path)
	for name, part := range map[string]string{
		"manifest.json":                 `"path": "nodes/node-3"`,
		"health.txt":                    "PROBLEM  node-3",
		"cluster/settings.json":         `"name": "prod"`,
		"cluster/nodes.json":            "quotes-(hidden)",
		"kubernetes/pods.json":          "OOMKilled",
		"nodes/node-1/log.txt":          "from node-1",
		"nodes/node-1/goroutines.pprof": "\x00\xffgoroutine",
		"nodes/___node-2/log.txt":       `\x1b[31m`,
	} {
		if !strings.Contains(files[name], part) {
			t.Errorf("%s lacks %q: %q; the files are %v", name, part, files[name], slices.Sorted(maps.Keys(files)))
		}
	}
	for name, text := range files {
		if strings.Contains(text, secret) {
			t.Errorf("%s holds a secret:\n%s", name, text)
		}
	}

	succeeds(t, "cluster support", path, "node-1")
	if files := readBundle(t, path); files["nodes/node-1/log.txt"] == "" || files["nodes/___node-2/log.txt"] != "" {
		t.Errorf("a bundle of node-1 holds %v", slices.Sorted(maps.Keys(files)))
	}

	other := filepath.Join(dir, "backup")
	must(0, os.WriteFile(other, []byte("precious"), 0o600))
	fails(t, "cluster support", other).says("is not a support bundle")
	fails(t, "cluster support", dir).says("is not a support bundle")
	fails(t, "cluster support", filepath.Join(dir, "absent", "file")).says("cannot write")
	fails(t, "cluster support", path, "node-9").says("no such node")
	if left := must(os.ReadDir(dir)); len(left) != 2 || string(must(os.ReadFile(other))) != "precious" || readBundle(t, path)["health.txt"] == "" {
		t.Errorf("refusals left %v", left)
	}
}
