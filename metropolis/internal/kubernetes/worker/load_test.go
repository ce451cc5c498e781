package worker

import (
	"bytes"
	"context"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

func imageFor(t *testing.T, architecture string) v1.Image {
	image, err := random.Image(4096, 1)
	must(t, err)
	config, err := image.ConfigFile()
	must(t, err)
	image, err = mutate.ConfigFile(image, &v1.ConfigFile{OS: "linux", Architecture: architecture, RootFS: config.RootFS})
	must(t, err)
	return image
}

// startImageService starts w's containerd, and returns the kubelet's view of its images.
func startImageService(ctx context.Context, t *testing.T, w *Worker) (cri.ImageServiceClient, *supervisor.Child) {
	must(t, w.configureContainerd())
	daemon := supervisor.Start(ctx, "containerd", w.runContainerd)
	must(t, daemon.Ready(ctx))
	conn, err := grpc.NewClient("unix://"+containerdSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return cri.NewImageServiceClient(conn), daemon
}

func TestLoadedImagesArePinnedAndBadArchivesRefused(t *testing.T) {
	ctx := supervise(t)
	_, daemon := startImageService(ctx, t, newWorker())
	archive := func(tag name.Reference, architecture string) []byte {
		var b bytes.Buffer
		must(t, tarball.Write(tag, imageFor(t, architecture), &b))
		return b.Bytes()
	}
	named := archive(name.MustParseReference("app:1"), runtime.GOARCH)
	unnamed := archive(name.MustParseReference("app@sha256:0000000000000000000000000000000000000000000000000000000000000000"), runtime.GOARCH)
	for _, c := range []struct {
		archive    []byte
		name, want string
	}{
		{named, "", "/library/app:1"},
		{unnamed, "other:2", "/library/other:2"},
		{unnamed, "", "give a name"},
		{named, "Not a name", "is not an image's name"},
		{named[:len(named)/2], "", "reading a Docker or OCI archive"},
		{nil, "", "reading a Docker or OCI archive"},
		{archive(name.MustParseReference("app:1"), "s390x"), "", "holds no image for linux/"},
	} {
		names, err := LoadImage(ctx, bytes.NewReader(c.archive), c.name)
		if err != nil {
			names = []string{err.Error()}
		}
		if len(names) != 1 || !strings.Contains(names[0], c.want) {
			t.Errorf("got %q, want %q", names, c.want)
		}
	}

	daemon.Stop()
	images, _ := startImageService(ctx, t, newWorker())
	status, err := images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: "app:1"}})
	if err != nil || !status.GetImage().GetPinned() {
		t.Errorf("after a restart the kubelet sees %v, %v", status, err)
	}
}

func TestPullsTryMirrorsInOrder(t *testing.T) {
	var askedFirst atomic.Bool
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "puller" || password != `a"b` {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		askedFirst.CompareAndSwap(false, r.URL.Path == "/v2/z/library/pulled/manifests/1")
		images.ServeHTTP(w, r)
	}))
	defer server.Close()
	host := server.Listener.Addr().String()
	tag, err := name.NewTag(host + "/a/library/pulled:1")
	must(t, err)
	must(t, remote.Write(tag, imageFor(t, runtime.GOARCH), remote.WithTransport(server.Client().Transport),
		remote.WithAuth(&authn.Basic{Username: "puller", Password: `a"b`})))

	w := newWorker()
	w.Settings.Registries = []*pb.ClusterSettings_Registry{
		{Host: "hub.test", Mirrors: []string{server.URL + "/v2/z", server.URL + "/v2/a"}},
		{
			Host:  host,
			Ca:    string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})),
			Login: &pb.ClusterSettings_Login{Username: "puller", Password: `a"b`},
		},
	}
	ctx := supervise(t)
	kubelet, _ := startImageService(ctx, t, w)
	_, err = kubelet.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: "hub.test/library/pulled:1"}})
	must(t, err)
	if !askedFirst.Load() {
		t.Error("the first mirror was passed over")
	}
}
