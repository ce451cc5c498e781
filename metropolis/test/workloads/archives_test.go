package workloads

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"

	"metropolis.local/metropolis/test/internal/cluster"
)

// layoutOf writes an image as `crane pull --format oci` does.
func layoutOf(t *testing.T, image v1.Image) string {
	dir := t.TempDir()
	oci, err := layout.Write(dir, empty.Index)
	cluster.Must(t, err)
	cluster.Must(t, oci.AppendImage(image))
	return dir
}

func skopeo(t *testing.T, from, to string) {
	t.Helper()
	if output, err := exec.Command("skopeo", "--insecure-policy", "--tmpdir", t.TempDir(), "copy", from, to).CombinedOutput(); err != nil {
		t.Fatalf("skopeo: %v: %s", err, output)
	}
}

func (s conventions) archives(t *testing.T) {
	defer s.Kubectl(t, "delete pods --selector test=settings --now --wait=false")
	image := newImage(t, s.Cluster)
	digest, err := image.Digest()
	cluster.Must(t, err)
	s.Metroctl(t, "image load --name example.test/layout:1", layoutOf(t, image))
	runImage(t, s.Cluster, "digest", "example.test/layout:1@"+digest.String(), "node-1")

	// Podman writes its archives with skopeo's code, and these names.
	archive := filepath.Join(t.TempDir(), "archive.tar")
	skopeo(t, "oci:"+layoutOf(t, newImage(t, s.Cluster)), "docker-archive:"+archive+":localhost/built:1")
	s.Metroctl(t, "image load", archive)
	runImage(t, s.Cluster, "short", "built:1", "node-2")

	// Kubernetes pulls this tag each time.
	cluster.Must(t, os.Remove(archive))
	skopeo(t, "oci:"+layoutOf(t, newImage(t, s.Cluster)), "oci-archive:"+archive+":example.test/piped:latest")
	compressed, err := exec.Command("gzip", "--fast", "--stdout", archive).Output()
	cluster.Must(t, err)
	load := s.MetroctlCommand(t.Context(), "image load -")
	load.Stdin = bytes.NewReader(compressed)
	if output, err := load.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	runImage(t, s.Cluster, "latest", "example.test/piped", "node-2")
}

func (s conventions) laterWorkers(t *testing.T) {
	const app, removed, local = "example.test/app:1", "example.test/removed:1", "example.test/local:1"
	load := func(args ...string) string {
		return s.Warnings(t, "image load", append([]string{layoutOf(t, newImage(t, s.Cluster))}, args...)...)
	}
	load("--name", app)
	load("--name", removed)
	load("--name", local, "node-1")
	s.Metroctl(t, "image remove --yes", removed)

	before := s.Record(t, "node-2")
	s.Metroctl(t, "local kill node-2")
	cluster.MustContain(t, load("--name", app), "node-2 does not answer, and will copy")
	s.Metroctl(t, "local start node-2")
	s.AwaitReturn(t, before)
	s.Metroctl(t, "local up --nodes 3")

	digestOn := func(node string) string {
		_, rest, _ := strings.Cut(s.Metroctl(t, "image list", node), app)
		return strings.Fields(rest)[0]
	}
	for _, node := range []string{"node-2", "node-3"} {
		runImage(t, s.Cluster, "on-"+node, app, node)
		cluster.Equal(t, "the build on "+node, digestOn(node), digestOn("node-1"))
	}
	if list := s.Metroctl(t, "image list node-3"); strings.Contains(list, removed) || strings.Contains(list, local) {
		t.Errorf("node-3 has an image that is not for it:\n%s", list)
	}
}
