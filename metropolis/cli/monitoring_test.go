package cli

import (
	"crypto/tls"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestMonitoringExport(t *testing.T) {
	c := newCluster(t, "cm,kc", "kw", "kw")
	c.locked(func() { c.nodes[2].State = pb.NodeState_NODE_STATE_NEW })
	dir := filepath.Join(t.TempDir(), "new")
	check := func() {
		t.Helper()
		var groups []targetGroup
		must(0, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, targetsFile))), &groups))
		var got []string
		for _, g := range groups {
			got = append(got, g.Labels["instance"]+g.Labels["__metrics_path__"])
		}
		want := "node-1/metrics node-1/metrics/etcd node-1/metrics/apiserver node-1/metrics/controller-manager node-1/metrics/scheduler " +
			"node-2/metrics node-2/metrics/kubelet node-2/metrics/cadvisor node-2/metrics/kube-proxy"
		if strings.Join(got, " ") != want || groups[0].Targets[0] != c.address(1)+":7840" || groups[0].Labels["cluster"] != "prod" {
			t.Errorf("got %v", groups)
		}
		must(tls.LoadX509KeyPair(filepath.Join(dir, "certificate.pem"), filepath.Join(dir, "key.pem")))
	}
	for range 2 {
		succeeds(t, "monitoring export", dir).prints(dir + " holds the credentials and 9 targets")
		check()
	}
	if mode := must(os.Stat(filepath.Join(dir, "key.pem"))).Mode(); mode != 0o600 {
		t.Errorf("the key has mode %v", mode)
	}

	must(0, os.WriteFile(filepath.Join(dir, "key.pem"), []byte("someone's"), 0o600))
	fails(t, "monitoring export", dir).says("holds another key", "--yes")
	succeeds(t, "monitoring export --yes", dir)
	fails(t, "monitoring export --every 1ms", dir).says("at least 1s")

	c.locked(func() { c.noQuorum = true })
	fails(t, "monitoring export --timeout 2s", dir).says("no quorum")
	check()
}

func TestTheDashboardNeedsATerminal(t *testing.T) {
	newCluster(t, "cm")
	fails(t, "dashboard").prints("").says("terminal", "node describe")
}
