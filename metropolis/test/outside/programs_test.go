package outside

import (
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/standin"
)

func postgresImage(t *testing.T) standin.Image {
	root := standin.Tool(t, "../postgresql")
	f := standin.Files{"etc/passwd": standin.Text(standin.Users + "postgres:x:999:999::/tmp:/bin/sh\n"), "var/run/postgresql": standin.Directory(0o1777)}
	cluster.Must(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		name := strings.TrimPrefix(path, root+"/")
		if err != nil || !d.Type().IsRegular() || strings.Contains(name, "/bitcode/") || !strings.Contains(name, "/postgresql/") {
			return err
		}
		f[name] = standin.CopyOf(t, 0o755, path)
		if base := d.Name(); base == "postgres" || base == "initdb" || base == "psql" || base == "pg_isready" {
			f["usr/bin/"+base] = standin.Link("/" + name)
			f.AddLibraries(t, path)
		}
		return nil
	}))
	utc, err := filepath.EvalSymlinks("/usr/share/zoneinfo/UTC")
	cluster.Must(t, err)
	f["usr/share/zoneinfo/UTC"] = standin.CopyOf(t, 0o644, utc)
	return standin.Busybox(t).With(t, f).As("999")
}

// TestIngressAndDatabase reboots every node in turn under Traefik and PostgreSQL, each set up as its manual says.
func TestIngressAndDatabase(t *testing.T) {
	c := cluster.New(t)
	c.Up(t, "--nodes 3")
	c.Metroctl(t, "node add role cm,kc node-2 node-3")
	traefik := standin.Files{}
	traefik.AddProgram(t, "traefik", standin.Tool(t, "../traefik/bin/traefik"))
	standin.Busybox(t).With(t, traefik).Running("traefik", "").Load(t, c, "traefik:latest")
	postgresImage(t).Load(t, c, "postgres:latest")
	c.Kubectl(t, "apply --filename testdata")
	for _, workload := range []string{"deployment/traefik", "deployment/web", "statefulset/postgres"} {
		c.Kubectl(t, "rollout status --timeout 2m", workload)
	}

	address := c.Kubectl(t, "get service traefik --output jsonpath={..ingress[0].ip}")
	requests := cluster.StartLoad(t, func() error {
		name, err := cluster.Fetch(&http.Transport{DisableKeepAlives: true}, "http://"+address+"/hostname", nil)
		if err != nil {
			return err
		}
		return cluster.Contains(name, "web-")
	})
	sql := func(statement string) (string, error) {
		return c.TryKubectl("exec postgres-0 -- psql --host postgres --username postgres --tuples-only --no-align --command", statement)
	}
	_, err := sql("create table rows (n int)")
	cluster.Must(t, err)
	var acknowledged atomic.Int32
	writes := cluster.StartLoad(t, func() error {
		_, err := sql(fmt.Sprintf("insert into rows values (%d)", acknowledged.Load()+1))
		if err == nil {
			acknowledged.Add(1)
		}
		return err
	})

	c.Patience *= 5
	c.Metroctl(t, "node reboot --all --yes")
	served, written := requests.Finish(t), writes.Finish(t)
	t.Logf("%d requests; %d rows, with %s as the longest gap", served.Successes, acknowledged.Load(), written.LongestGap)
	if len(served.Failures) > 0 {
		t.Errorf("requests through the ingress failed: %v", served.Failures)
	}
	count, err := sql("select count(distinct n) from rows")
	cluster.Must(t, err)
	cluster.Equal(t, "the rows", strings.TrimSpace(count), strconv.Itoa(int(acknowledged.Load())))
}
