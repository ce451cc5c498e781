package cli

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/client/health"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestBadInputGetsAClearError(t *testing.T) {
	isolate(t)
	newContext(t, "test")
	for line, want := range map[string]string{
		"":                              "metroctl needs a command",
		"node":                          "metroctl node needs a command",
		"node lsit":                     "did you mean list?",
		"node add role":                 "an argument is missing",
		"node add role kw":              "an argument is missing",
		"node add role king node-1":     `unknown role "king"`,
		"node add role kw, node-1":      `unknown role ""`,
		"node delete --yes":             "an argument is missing",
		"node describe --columns size":  `unknown column "size"`,
		"node list -o xml":              "use table, json or yaml",
		"node list --endpoints a/b":     "is no endpoint",
		"node list --context other":     "no such context",
		"node list --context ../x":      "cannot name a context",
		"node approve --all node-2":     "not both",
		"node taint node-1 a=1":         "must end in :NoSchedule",
		"node label node-1 a":           "KEY=VALUE",
		"node label node-1 a=1 a-":      "named twice",
		"node logs node-1 --severity 9": "unknown severity",
		"ticket create --lifetime 0":    "must be positive",
		"cluster rediscover node-1":     "not an IP address",
		"kubeconfig file":               `unexpected argument "file"`,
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

func TestANumberIsNeverAbbreviated(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		var m client.Directory
		for _, n := range random.Perm(150)[:5] {
			m.Nodes = append(m.Nodes, client.Location{ID: fmt.Sprint(idPrefix, n), Name: fmt.Sprint("node-", n)})
		}
		for _, want := range m.Nodes {
			if found, err := lookup(m, want.Name); err != nil || found.ID != want.ID {
				t.Fatalf("%s among %v: got %v, %v", want.Name, m.Nodes, found, err)
			}
			// Without its last digit, a name is another node's or nobody's.
			short := want.Name[:len(want.Name)-1]
			if short == "node-" || slices.ContainsFunc(m.Nodes, func(n client.Location) bool { return n.Name == short }) {
				continue
			}
			if found, err := lookup(m, short); !errors.Is(err, errUnknownNode) {
				t.Fatalf("%s among %v: got %v, %v, want no such node", short, m.Nodes, found, err)
			}
		}
	}
}

func TestNodeTextCannotControlTheTerminal(t *testing.T) {
	// A colour, a one-byte CSI, and a change of direction.
	const raw = "\x1b[31m\u009b\u202e"
	var out strings.Builder
	for _, form := range []format{formatTable, formatJSON, formatYAML} {
		env := &environment{stdout: &out, stderr: &out, output: form}
		for what, write := range map[string]func(){
			"a result":  func() { must(0, env.show(message{&pb.Node{Name: raw}}, [][]string{{raw}})) },
			"a warning": func() { env.warnf("%s", raw) },
			"a finding": func() { out.WriteString(describeHealth(health.Report{Findings: []health.Finding{{Cause: raw}}})) },
		} {
			out.Reset()
			if write(); strings.ContainsAny(out.String(), "\x1b\u009b\u202e") || !strings.Contains(out.String(), "[31m") {
				t.Errorf("%s, as %s, is printed as %q", what, form, &out)
			}
		}
	}
}

func TestContextTravels(t *testing.T) {
	isolate(t)
	newContext(t, "test", "first-node")
	first := textFile(t, succeeds(t, "context export").stdout)
	isolate(t)
	newContext(t, "test", "second-node")

	fails(t, "context import", first).says("other credentials", "--name")
	fails(t, "context import --name ../up", first).says("cannot name a context")
	fails(t, "context import -").says("not an exported context")
	for range 2 {
		succeeds(t, "context import --name first", first)
		succeeds(t, "__complete node delete", "").prints("first-node :4")
	}

	fails(t, "context delete first").says("--yes")
	succeeds(t, "context delete first --yes")
	fails(t, "node list").says("no context is in use")
	fails(t, "context use first").says("no such context")
	succeeds(t, "context use test")
}

func TestAnOlderExportDoesNotLowerTheEpoch(t *testing.T) {
	isolate(t)
	c, store := newContext(t, "test"), must(contexts.DefaultStore())
	older := textFile(t, succeeds(t, "context export").stdout)
	c.Epoch = 2
	must(0, store.Remember("test", c.Memory))
	succeeds(t, "context import", older)
	if got := must(store.Load("test")).Epoch; got != 2 {
		t.Errorf("the epoch is %d", got)
	}
}

func TestCompletion(t *testing.T) {
	isolate(t)
	newContext(t, "test", "node-1", "node-2")
	succeeds(t, "__complete node add role cm,k").prints("cm,kc cm,kw :4")
	succeeds(t, "__complete node add role kw node-1 no").prints("node-2 :4")
	succeeds(t, "__complete context use t").prints("test :4")
}

func TestRolesHaveKubectlsWordsToo(t *testing.T) {
	if got, err := parseRoles("Worker, control-plane,etcd,kw"); err != nil || got.String() != "ConsensusMember,KubernetesController,KubernetesWorker" {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestTheDashboardNeedsATerminal(t *testing.T) {
	isolate(t)
	newContext(t, "test")
	fails(t, "dashboard").prints("").says("terminal", "node describe")
}
