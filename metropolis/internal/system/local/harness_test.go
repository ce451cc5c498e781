package local

import (
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/config"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

const (
	// silence is how long a test listens before it believes that no answer comes.
	silence  = 500 * time.Millisecond
	patience = 30 * time.Second
)

func newCluster(t *testing.T, h Host, name string, offline bool) *Cluster {
	t.Helper()
	c, err := h.Create(name, config.Default(), offline)
	must(t, err)
	return c
}

// startNode adds a node with a ticket for the stand-in, and starts it.
func startNode(t *testing.T, c *Cluster, ticket string) Node {
	t.Helper()
	n, err := c.AddNode()
	must(t, err)
	must(t, c.Provision(n.Name(), &storedv1.Parameters{Enrolment: &storedv1.Parameters_Ticket{Ticket: ticket}}))
	must(t, c.Start(n.Name()))
	return c.Nodes[n.Number-1]
}

func bootNode(t *testing.T, c *Cluster) Node {
	t.Helper()
	n := startNode(t, c, "")
	awaitAddress(t, n)
	return n
}

func awaitAddress(t *testing.T, n Node) {
	t.Helper()
	eventually(t, n.Name()+" to report "+n.Address.String(), func() bool { return ask(n, "address", "") == n.Address.String()+"/24" })
}

// ask returns the stand-in's answer, or an error's text.
func ask(n Node, verb, arg string) string {
	timeout := silence
	if verb == "dial" {
		timeout = patience
	}
	client := http.Client{Timeout: timeout, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(fmt.Sprintf("http://%s/%s?arg=%s", n.Address, verb, url.QueryEscape(arg)))
	if err != nil {
		return "no answer: " + err.Error()
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

func expect(t *testing.T, n Node, verb, arg, want string) {
	t.Helper()
	if got := ask(n, verb, arg); !strings.Contains(got, want) {
		t.Errorf("%s: %s %s gave %q, want %q", n.Name(), verb, arg, got, want)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(busyInterval) {
		if time.Since(began) > patience {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want one with %q", err, want)
	}
}

func status(t *testing.T, c *Cluster, n Node) Status {
	t.Helper()
	s, err := c.Status(c.Nodes[n.Number-1])
	must(t, err)
	return s
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

// destroyAll destroys a host's clusters, and fails if anything of them is left.
func destroyAll(t *testing.T, h Host) {
	t.Helper()
	clusters, err := h.List()
	must(t, err)
	for _, c := range clusters {
		must(t, c.Destroy())
		if left := leftovers(t, c); len(left) > 0 {
			t.Errorf("%s left %v", c.Name, left)
		}
	}
}

// leftovers searches the host itself, not the record, for a cluster's ID.
func leftovers(t *testing.T, c *Cluster) (left []string) {
	t.Helper()
	note := func(kind, text string) {
		if strings.Contains(text, "metro"+c.ID) || strings.Contains(text, "-"+c.ID) {
			left = append(left, kind+" "+text)
		}
	}
	for _, root := range []string{"/sys/fs/cgroup", c.host.Dir} {
		must(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, _ error) error {
			note("path", path)
			return nil
		}))
	}
	processes, err := filepath.Glob("/proc/[0-9]*/mountinfo")
	must(t, err)
	for _, path := range processes {
		data, _ := os.ReadFile(path)
		note("mounts in "+path, string(data))
	}
	links, err := netlink.LinkList()
	must(t, err)
	for _, link := range links {
		note("link", link.Attrs().Name)
	}
	conn := &nftables.Conn{}
	chains, err := conn.ListChains()
	must(t, err)
	for _, chain := range chains {
		note("table", chain.Table.Name)
		rules, err := conn.GetRules(chain.Table, chain)
		must(t, err)
		for _, rule := range rules {
			note("rule", string(rule.UserData))
		}
	}
	return left
}
