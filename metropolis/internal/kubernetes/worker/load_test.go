package worker

import (
	"bytes"
	"context"
	"encoding/json"
	"encoding/pem"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/anypb"
	"k8s.io/apimachinery/pkg/util/wait"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/pkg/event"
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
func startImageService(ctx context.Context, t *testing.T, w *Worker) (kubelet cri.ImageServiceClient, stop func()) {
	must(t, w.configureContainerd())
	daemon := supervisor.Start(ctx, "containerd", w.runContainerd)
	must(t, daemon.Ready(ctx))
	service := &imageService{settings: new(event.Value[*pb.ClusterSettings])}
	service.settings.Set(w.Settings)
	service.coming.Set(nil)
	serving := supervisor.Start(ctx, "images", service.run)
	must(t, serving.Ready(ctx))
	conn, err := grpc.NewClient("unix://"+imageServiceSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return cri.NewImageServiceClient(conn), func() { stopAll(serving, daemon) }
}

func TestLoadedImagesArePinnedAndBadArchivesRefused(t *testing.T) {
	ctx := supervise(t)
	_, stop := startImageService(ctx, t, newWorker())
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
		digests, err := (Images{}).Load(ctx, bytes.NewReader(c.archive), c.name)
		names := slices.Collect(maps.Keys(digests))
		if err != nil {
			names = []string{err.Error()}
		}
		if len(names) != 1 || !strings.Contains(names[0], c.want) {
			t.Errorf("got %q, want %q", names, c.want)
		}
	}

	stop()
	images, _ := startImageService(ctx, t, newWorker())
	status, err := images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: "app:1"}})
	if err != nil || !status.GetImage().GetPinned() {
		t.Errorf("after a restart the kubelet sees %v, %v", status, err)
	}
}

// archiveOf writes images as `docker save` does, by their names.
func archiveOf(t *testing.T, byName map[string]v1.Image) *bytes.Buffer {
	references := map[name.Reference]v1.Image{}
	for text, image := range byName {
		tag, err := name.NewTag(text)
		must(t, err)
		references[tag] = image
	}
	var b bytes.Buffer
	must(t, tarball.MultiRefWrite(references, &b))
	return &b
}

func idOf(t *testing.T, image v1.Image) string {
	id, err := image.ConfigName()
	must(t, err)
	return id.String()
}

func TestALoadChangesAllOrNothingAndFreesWhatItReplaces(t *testing.T) {
	ctx := supervise(t)
	kubelet, _ := startImageService(ctx, t, newWorker())
	client, err := dialContainerd()
	must(t, err)
	defer func() { _ = client.Close() }()
	// load returns once CRI has heard of the images, and so has given each its ID.
	load := func(byName map[string]v1.Image) {
		_, err := (Images{}).Load(ctx, archiveOf(t, byName), "")
		must(t, err)
		for text, image := range byName {
			must(t, wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
				status, err := kubelet.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: text}})
				return status.GetImage().GetId() == idOf(t, image) && len(status.GetImage().GetRepoTags()) > 0, err
			}))
		}
	}
	stored := func(image v1.Image) bool {
		_, err := client.ContentStore().Info(ctx, digest.Digest(idOf(t, image)))
		return err == nil
	}
	const app, other = "example.com/app:1", "example.com/other:1"
	first, second := imageFor(t, runtime.GOARCH), imageFor(t, runtime.GOARCH)
	load(map[string]v1.Image{app: first, other: first})

	// Its layer is not the one that its configuration names.
	config, err := imageFor(t, runtime.GOARCH).ConfigFile()
	must(t, err)
	damaged := withConfig{imageFor(t, runtime.GOARCH), config}
	for _, byName := range []map[string]v1.Image{{app: damaged}, {app: second, other: damaged}, {app: damaged, other: second}} {
		if _, err := (Images{}).Load(ctx, archiveOf(t, byName), ""); err == nil || !strings.Contains(err.Error(), "unpacking") {
			t.Fatalf("loading a damaged archive: got %v", err)
		}
		for _, text := range []string{app, other} {
			image, err := client.GetImage(ctx, text)
			must(t, err)
			if config, err := image.Config(ctx); err != nil || config.Digest.String() != idOf(t, first) {
				t.Fatalf("after a failed load, %s is %v: %v", text, config.Digest, err)
			}
		}
	}

	load(map[string]v1.Image{app: second})
	if !stored(first) {
		t.Fatal("a build that still has another name was freed")
	}
	load(map[string]v1.Image{other: second})
	if stored(first) || !stored(second) {
		t.Errorf("the replaced build is stored: %t; the new one: %t", stored(first), stored(second))
	}

	_, err = client.ContainerService().Create(ctx, containers.Container{
		ID: "pod", Image: other, Runtime: containers.RuntimeInfo{Name: "none"}, Spec: &anypb.Any{TypeUrl: "none"},
	})
	must(t, err)
	load(map[string]v1.Image{app: first})
	if _, err := (Images{}).Remove(ctx, []string{app, other}, false); err == nil || !strings.Contains(err.Error(), "a pod uses "+other) || !stored(first) {
		t.Fatalf("removing an image in use: got %v, and the other is stored: %t", err, stored(first))
	}
	for _, dryRun := range []bool{true, false} {
		removed, err := Images{}.Remove(ctx, []string{app, "absent:1"}, dryRun)
		if err != nil || !slices.Equal(removed, []string{app}) || stored(first) != dryRun {
			t.Fatalf("with dryRun being %t: got %q, %v, and the image is stored: %t", dryRun, removed, err, stored(first))
		}
	}
	if list := listed(ctx, t, "example.com/"); len(list) != 1 || !list[0].GetInUse() || list[0].GetOrigin() != pb.ImageOrigin_IMAGE_ORIGIN_LOADED {
		t.Errorf("the images are %v", list)
	}
}

// listed leaves out the images of other tests.
func listed(ctx context.Context, t *testing.T, prefix string) []*pb.Image {
	list, err := Images{}.List(ctx)
	must(t, err)
	return slices.DeleteFunc(list, func(image *pb.Image) bool { return !strings.HasPrefix(image.GetName(), prefix) })
}

// withConfig is an image whose configuration need not fit its layers.
type withConfig struct {
	v1.Image
	config *v1.ConfigFile
}

func (i withConfig) RawConfigFile() ([]byte, error) { return json.Marshal(i.config) }
func (i withConfig) ConfigName() (v1.Hash, error)   { return partial.ConfigName(i) }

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
	pulled := imageFor(t, runtime.GOARCH)
	must(t, remote.Write(tag, pulled, remote.WithTransport(server.Client().Transport),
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

	// A pull leaves a tag, a digest and an ID.
	if list := listed(ctx, t, "hub.test/"); len(list) != 1 || list[0].GetOrigin() != pb.ImageOrigin_IMAGE_ORIGIN_PULLED || list[0].GetSizeBytes() < 4096 {
		t.Fatalf("the images are %v", list)
	}
	_, err = Images{}.Remove(ctx, []string{"hub.test/library/pulled:1"}, false)
	must(t, err)
	client, err := dialContainerd()
	must(t, err)
	defer func() { _ = client.Close() }()
	if _, err := client.ContentStore().Info(ctx, digest.Digest(idOf(t, pulled))); err == nil || len(listed(ctx, t, "hub.test/")) != 0 {
		t.Error("the image has outlived its removal")
	}
}
