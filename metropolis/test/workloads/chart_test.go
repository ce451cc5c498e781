package workloads

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"metropolis.local/metropolis/test/internal/cluster"
)

const chartReplicas = 3

// testChart installs an ordinary chart with Helm, and restarts every node under it.
func testChart(t *testing.T, c *cluster.Cluster) {
	c.Metroctl(t, "image load", webhookImage(t))
	c.Helm(t, "install shop testdata/chart --wait --timeout 110s")
	cluster.Must(t, cluster.Contains(c.Kubectl(t, "logs job/shop-check"), "shop-0", "shop-1", "shop-2"))
	c.RunPod(t, "stranger", "node-3")
	for i := range chartReplicas {
		c.Kubectl(t, fmt.Sprintf("exec shop-%d -- sh -c", i), "echo order for $(hostname) >/data/order && sync /data/order /data")
	}
	checkChart(t, c)

	c.Metroctl(t, "local stop node-3")
	c.Metroctl(t, "local kill node-1 node-2")
	c.Metroctl(t, "local start node-1 node-2 node-3")
	checkChart(t, c)

	c.Helm(t, "uninstall shop")
	c.Kubectl(t, "delete pod/stranger job/shop-check --wait=false")
	c.Kubectl(t, "delete pvc --selector app=shop")
}

func checkChart(t *testing.T, c *cluster.Cluster) {
	t.Helper()
	var pods []cluster.Pod
	for i := range chartReplicas {
		pods = append(pods, c.AwaitPod(t, fmt.Sprint("statefulset.kubernetes.io/pod-name=shop-", i)))
	}
	for _, pod := range pods {
		cluster.Eventually(t, "the data of "+pod.Name+", by its name in the headless Service", func() error {
			order, err := c.TryKubectl("exec shop-0 -- timeout 3 wget -qO-", "http://"+pod.Name+".shop:9090/order")
			if err != nil {
				return err
			}
			return cluster.Contains(order, "order for "+pod.Name)
		})
	}

	stranger := c.AwaitPod(t, "name=stranger")
	cluster.Eventually(t, "a stranger to reach the public port", func() error { return pods[0].Reach(stranger.Process) })
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	if conn, err := stranger.Process.Dial(ctx, "tcp", pods[0].IP+":9090"); err == nil {
		t.Error("the NetworkPolicy let a stranger in")
		cluster.Must(t, conn.Close())
	}

	cluster.Eventually(t, "the LoadBalancer to answer this host", func() error {
		address := c.Kubectl(t, "get service shop-public -o jsonpath={.status.loadBalancer.ingress[0].ip}")
		if !strings.HasPrefix(address, "10.147.100.20") {
			return fmt.Errorf("its address is %q, which is not of the pool", address)
		}
		answer, err := cluster.Fetch(&http.Transport{}, "http://"+address+"/hostname", nil)
		if err != nil {
			return err
		}
		return cluster.Contains(answer, "shop-")
	})

	order := func(data string) error {
		manifest := "{apiVersion: v1, kind: ConfigMap, metadata: {name: order, labels: {checked-by: shop}}, data: " + data + "}"
		_, err := c.TryKubectl("create --dry-run=server --filename", cluster.File(t, "order.yaml", "---\n"+manifest))
		return err
	}
	cluster.Eventually(t, "the webhook to admit an order", func() error { return order("{item: tea}") })
	cluster.Must(t, cluster.Contains(fmt.Sprint(order("{}")), "an order needs an item"))
}

// webhookImage builds the chart's admission webhook, and returns the path of its image.
func webhookImage(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	build := exec.Command("go", "build", "-ldflags", "-s -w", "-o", dir, "./testdata/webhook")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building the webhook: %v\n%s", err, output)
	}
	var files bytes.Buffer
	archive := tar.NewWriter(&files)
	cluster.Must(t, archive.AddFS(os.DirFS(dir)))
	cluster.Must(t, archive.Close())
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil })
	cluster.Must(t, err)
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Entrypoint: []string{"/webhook"}},
	})
	cluster.Must(t, err)
	image, err = mutate.AppendLayers(image, layer)
	cluster.Must(t, err)
	path := filepath.Join(dir, "image.tar")
	cluster.Must(t, tarball.WriteToFile(path, name.MustParseReference("metropolis.local/webhook:1"), image))
	return path
}
