package conformance

import (
	"os/exec"
	"path"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	images "k8s.io/kubernetes/test/utils/image"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/standin"
)

// standIns returns the images that the tests run.
func standIns(t *testing.T, tools string) map[images.ImageID]standin.Image {
	t.Helper()
	program := func(name string) standin.File { return standin.CopyOf(t, 0o755, tools, name) }
	busybox := standin.Busybox(t)
	network := busybox.With(t, networkFiles(t))
	agnhost := network.With(t, agnhostFiles(t, tools)).Running("/agnhost", "pause")
	nginx := standin.Nginx(t, 80)
	consumer := standin.Files{"consumer": program("resource-consumer"), "consume-cpu/consume-cpu": program("consume-cpu")}
	consumer.AddProgram(t, "stress", standin.Tool(t, "stress"))
	picture := func(name string) standin.Image {
		return agnhost.Running("/agnhost", "test-webserver").With(t, standin.Files{
			"data.json":   standin.CopyOf(t, 0o644, tools, name, "data.json"),
			name + ".jpg": standin.CopyOf(t, 0o644, tools, name, name+".jpg"),
		})
	}
	return map[images.ImageID]standin.Image{
		images.Agnhost:          agnhost,
		images.AgnhostPrev:      agnhost,
		images.APIServer:        busybox.With(t, standin.Files{"sample-apiserver": program("sample-apiserver")}).Running("/sample-apiserver", ""),
		images.BusyBox:          busybox,
		images.Etcd:             busybox.With(t, standin.Files{"usr/local/bin/etcd": program("etcd")}).Running("", "etcd"),
		images.GlibcDnsTesting:  network,
		images.Kitten:           picture("kitten"),
		images.Nautilus:         picture("nautilus"),
		images.Nginx:            nginx,
		images.NginxNew:         nginx,
		images.Nonewprivs:       standin.NoNewPrivs(t),
		images.NonRoot:          busybox.As("1234"),
		images.Pause:            standin.Pause(t),
		images.ResourceConsumer: busybox.With(t, consumer).Running("/consumer", ""),
	}
}

func networkFiles(t *testing.T) standin.Files {
	t.Helper()
	f := standin.Files{}
	f.AddProgram(t, "nc", "/bin/nc.openbsd")
	f.AddProgram(t, "wget", standin.Tool(t, "ash"))
	for _, name := range []string{"curl", "dd", "dig", "getent", "ip", "nslookup", "ss"} {
		source, err := exec.LookPath(name)
		cluster.Must(t, err)
		f.AddProgram(t, name, source)
	}
	return f
}

func agnhostFiles(t *testing.T, tools string) standin.Files {
	t.Helper()
	return standin.Files{
		"agnhost":       standin.CopyOf(t, 0o755, tools, "agnhost"),
		"agnhost-2":     standin.Link("agnhost"),
		"localhost.crt": standin.CopyOf(t, 0o644, tools, "porter/localhost.crt"),
		"localhost.key": standin.CopyOf(t, 0o644, tools, "porter/localhost.key"),
		"uploads":       standin.Directory(0o755),
		"etc/passwd":    standin.Text(standin.Users + "user-defined-in-image:x:1000:1000::/home:/bin/sh\n"),
		"etc/group":     standin.Text(standin.Groups + "user-defined-in-image:x:1000:\ngroup-defined-in-image:x:50000:user-defined-in-image\n"),
		// The test of image volumes looks for the name of upstream's base here, to see that a lower layer is mounted.
		"etc/os-release": standin.Text("NAME=\"Debian's programs, standing in for Alpine Linux\"\n"),
	}
}

// serveStandIns returns a cluster file that names their mirror, and a list of repositories that sends the suite there.
func serveStandIns(t *testing.T, tools string) (clusterFile, repositories string) {
	t.Helper()
	built := map[string]v1.Image{}
	for id, image := range standIns(t, tools) {
		nameAndTag := path.Base(images.GetE2EImage(id))
		built[nameAndTag] = image.Build(t, nameAndTag)
	}
	for _, key := range []string{
		"promoterE2e", "buildImage", "invalid", "gcEtcd", "gc", "sigStorage", "private", "dockerLibrary", "cloudProviderGcp",
	} {
		repositories += key + "Registry: images.metropolis.test\n"
	}
	return standin.Serve(t, built), repositories
}
