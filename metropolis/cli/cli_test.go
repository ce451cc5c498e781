package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"metropolis.local/metropolis/cli/internal/contexts"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestBadInputGetsAClearError(t *testing.T) {
	newCluster(t, "cm", "")
	for line, want := range map[string]string{
		"":                              "metroctl needs a command",
		"node":                          "metroctl node needs a command",
		"node lsit":                     "did you mean list?",
		"node add role":                 "an argument is missing",
		"node add role kw":              "an argument is missing",
		"node add role king node-1":     `unknown role "king"`,
		"node add role kw, node-1":      `unknown role ""`,
		"node add role kw node-9":       "node-9: no such node",
		"node add role kw node":         "matches 2 nodes",
		"node delete --yes":             "an argument is missing",
		"node delete --yes node-9":      "no such node",
		"node describe node-9":          "no such node",
		"node describe --filter ((":     "syntax error",
		"node describe --columns size":  `unknown column "size"`,
		"node list -o xml":              "use table, json or yaml",
		"node list --endpoints a/b":     "is no endpoint",
		"node list --context other":     "no such context",
		"node list --context ../x":      "cannot name a context",
		"node approve --all node-2":     "not both",
		"node label node-1 a":           "KEY=VALUE",
		"node label node-1 a=1 a-":      "named twice",
		"node logs node-1 --severity 9": "unknown severity",
		"node logs node-9":              "no such node",
		"ticket create --lifetime 0":    "must be positive",
		"cluster rediscover node-1":     "not an IP address",
		"kubeconfig file":               `unexpected argument "file"`,
		"debug trace node-1":            `this platform has no tracing \x1b`,
	} {
		fails(t, line).prints("").says(want)
	}
}

func TestConfigCheck(t *testing.T) {
	path := filepath.Join(t.TempDir(), "cluster.yaml")
	write := func(text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write("name: prod\nnetwork:\n  domain: example\n")
	clean := succeeds(t, "config check", path).stdout
	if !strings.Contains(clean, "10.192.0.0/11") {
		t.Errorf("the defaults are missing from\n%s", clean)
	}
	write("\ufeff# comment\r\nname: 'prod'\r\nnetwork: {domain: example}\r\n")
	succeeds(t, "config check", path).prints(clean)
	write("name: prod\nnetwrok: {}\n")
	fails(t, "config check", path).says(path+":2", "network")
}

func TestDescribe(t *testing.T) {
	c := newCluster(t, "kc,cm", "kw")
	succeeds(t, "node describe node-1").prints("NODE ID NAME STATE ADDRESS HEALTH ROLES VERSION HEARTBEAT " +
		c.nodes[0].GetId() + " node-1 UP " + c.address(1) + " HEALTHY ConsensusMember,KubernetesController v1 1s")
	for _, name := range []string{"node-2", c.nodes[1].GetId(), "metropolis-b", "b0", c.address(2)} {
		succeeds(t, "node describe --columns Name", name).prints("NAME node-2")
	}
	succeeds(t, "node list --columns name --filter", workerFilter).prints("NAME node-2")
	succeeds(t, "node list node-1 -o json --filter", workerFilter).prints("[]")

	var nodes []struct {
		Status struct {
			Address string `json:"external_address"`
		}
	}
	if err := json.Unmarshal([]byte(succeeds(t, "node list -o json").stdout), &nodes); err != nil || len(nodes) != 2 || nodes[1].Status.Address != c.address(2) {
		t.Errorf("got %v, %v; want both nodes, with proto field names", nodes, err)
	}
}

func TestANumberIsNeverAbbreviated(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		var m contexts.Memory
		for _, n := range random.Perm(150)[:5] {
			m.Nodes = append(m.Nodes, contexts.Node{ID: fmt.Sprint(idPrefix, n), Name: fmt.Sprint("node-", n)})
		}
		for _, want := range m.Nodes {
			if found, err := lookup(m, want.Name); err != nil || found.ID != want.ID {
				t.Fatalf("%s among %v: got %v, %v", want.Name, m.Nodes, found, err)
			}
			// Without its last digit, a name is another node's or nobody's.
			short := want.Name[:len(want.Name)-1]
			if short == "node-" || slices.ContainsFunc(m.Nodes, func(n contexts.Node) bool { return n.Name == short }) {
				continue
			}
			if found, err := lookup(m, short); !errors.Is(err, errUnknownNode) {
				t.Fatalf("%s among %v: got %v, %v, want no such node", short, m.Nodes, found, err)
			}
		}
	}
}

func TestNodesAnswerWithoutAQuorum(t *testing.T) {
	c := newCluster(t, "cm", "kw")
	succeeds(t, "node list")
	c.locked(func() { c.noQuorum = true })

	fails(t, "node list --timeout 2s").says("has no quorum", "node describe NODE")
	succeeds(t, "node describe node-2 --columns name,health").prints("NAME HEALTH node-2 UNKNOWN").says("has no quorum")
	for _, name := range []string{"node-2", c.address(2)} {
		succeeds(t, "node logs --tail 1 --severity WARNING "+name+" a.b").prints("1970-01-01T00:00:00.000Z WARNING a.b: from node-2")
	}
	succeeds(t, "debug pprof node-2 goroutine").prints("\x00\xffgoroutine")

	t.Log("Another node at a remembered address cannot answer in its place.")
	c.kill("node-2")
	c.boot(c.nodes[0], c.address(2))
	fails(t, "node logs node-2").says("node-2 does not answer")
}

func TestNodeTextCannotControlTheTerminal(t *testing.T) {
	c := newCluster(t, "cm")
	c.locked(func() { c.nodes[0].Status.Version = rawText })
	for _, line := range []string{"node describe", "node logs node-1"} {
		for _, form := range []string{"table", "json", "yaml"} {
			if out := succeeds(t, line, "-o", form).stdout; strings.ContainsAny(out, "\u009b\u202e") || !strings.Contains(out, "[31m") {
				t.Errorf("%s -o %s printed %q", line, form, out)
			}
		}
	}
}

func TestCuratorsAreFoundThroughRememberedNodes(t *testing.T) {
	c := newCluster(t, "cm", "", "")
	succeeds(t, "node list")
	c.kill("node-1")
	c.locked(func() {
		c.nodes[0].Roles, c.nodes[0].Seat = nil, nil
		c.nodes[2].Roles, c.nodes[2].Seat = roleSet{consensusMember}.proto(), &pb.Seat{}
	})
	succeeds(t, "cluster status").prints("Cluster: prod API address: - Leader: being elected etcd leader: node-3 Failures tolerated: 0 " +
		"MEMBER ADDRESS SEAT ALIVE node-3 " + c.address(3) + " voter yes")
	succeeds(t, "context list").prints("NAME CURRENT ENDPOINTS test yes " + c.address(3))
}

func TestRediscover(t *testing.T) {
	c := newCluster(t, "cm", "cm", "kw")
	succeeds(t, "node list")
	c.locked(func() { c.noQuorum = true })
	for i, node := range c.nodes[:2] {
		c.kill(node.GetName())
		c.boot(node, c.address(11+i))
	}
	succeeds(t, "cluster rediscover", c.address(12), c.address(11)).prints("node-1 is at " + c.address(11) + " node-2 is at " + c.address(12))
	succeeds(t, "context list").prints("NAME CURRENT ENDPOINTS test yes " + c.address(11) + "," + c.address(12))
	c.locked(func() {
		if got := c.told["node-3"]; len(got) != 2 {
			t.Errorf("the worker was told %v, want both members", got)
		}
	})
}

func TestTickets(t *testing.T) {
	newCluster(t, "cm")
	succeeds(t, "ticket create --lifetime 1h").prints("good-for-1h0m0s").says("Ticket t1")
	succeeds(t, "ticket create --uses 3 --roles kw --auto-approve -o yaml").
		prints("text: good-for-24h0m0s ticket: auto_approve: true id: t1 max_uses: 3 roles: kubernetes_worker: {} uses: 0")
	succeeds(t, "ticket list -o json").prints("[]")
}

func TestContextTravels(t *testing.T) {
	export := func() string {
		path := filepath.Join(t.TempDir(), "context.json")
		if err := os.WriteFile(path, []byte(succeeds(t, "context export").stdout), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	newCluster(t, "cm")
	first := export()
	newCluster(t, "cm", "")

	fails(t, "context import", first).says("other credentials", "--name")
	fails(t, "context import --name ../up", first).says("cannot name a context")
	fails(t, "context import -").says("not an exported context")
	for range 2 {
		succeeds(t, "context import --name first", first)
		succeeds(t, "node list --columns name").prints("NAME node-1")
	}
	succeeds(t, "node list --columns name --context test").prints("NAME node-1 node-2")

	fails(t, "context delete first").says("--yes")
	succeeds(t, "context delete first --yes")
	fails(t, "node list").says("no context is in use")
	fails(t, "context use first").says("no such context")
	succeeds(t, "context use test")
}

func TestAnOlderExportDoesNotLowerTheEpoch(t *testing.T) {
	c := newCluster(t, "cm")
	older := textFile(t, succeeds(t, "context export").stdout)
	if err := must(contexts.DefaultStore()).Remember("test", contexts.Memory{Endpoints: []string{c.address(1)}, Epoch: 2}); err != nil {
		t.Fatal(err)
	}
	succeeds(t, "context import", older)
	fails(t, "node list --timeout 2s").says("from before the cluster was restored")
}

func TestDamagedMemoryIsRebuilt(t *testing.T) {
	c := newCluster(t, "cm")
	if err := must(contexts.DefaultStore()).Write("test", "cluster.json", []byte("{")); err != nil {
		t.Fatal(err)
	}
	fails(t, "node list").says("--endpoints")
	succeeds(t, "node list --endpoints", c.address(1))
	succeeds(t, "node list")
}

func TestCompletion(t *testing.T) {
	c := newCluster(t, "cm", "")
	succeeds(t, "node list")
	c.kill("node-1")
	succeeds(t, "__complete node add role cm,k").prints("cm,kc cm,kw :4")
	succeeds(t, "__complete node add role kw node-1 no").prints("node-2 :4")
	succeeds(t, "__complete context use t").prints("test :4")
}
