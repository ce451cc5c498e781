package conformance

import (
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/types"
	images "k8s.io/kubernetes/test/utils/image"

	"metropolis.local/metropolis/test/internal/cluster"
)

// A standIn has what the tests use of one of upstream's images, at the same paths.
type standIn struct {
	layers          []v1.Layer
	entrypoint, cmd string // split at spaces
	user            string
}

// with returns the stand-in with one more layer.
func (s standIn) with(t *testing.T, f files) standIn {
	t.Helper()
	s.layers = append(slices.Clip(s.layers), f.layer(t))
	return s
}

func (s standIn) running(entrypoint, cmd string) standIn {
	s.entrypoint, s.cmd = entrypoint, cmd
	return s
}

// image is labelled with its name, which makes two versions of one image differ.
func (s standIn) image(t *testing.T, name string) v1.Image {
	t.Helper()
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: strings.Fields(s.entrypoint), Cmd: strings.Fields(s.cmd), User: s.user,
			Env:    []string{"PATH=/usr/local/bin:/usr/bin"},
			Labels: map[string]string{"metropolis.local/stands-in-for": name},
		},
	})
	cluster.Must(t, err)
	image, err = mutate.AppendLayers(image, s.layers...)
	cluster.Must(t, err)
	return image
}

// standIns returns the images that the conformance and NetworkPolicy tests run.
func standIns(t *testing.T, tools string) map[images.ImageID]standIn {
	t.Helper()
	program := func(name string) file { return copyOf(t, 0o755, tools, name) }
	busybox := standIn{cmd: "sh"}.with(t, busyboxFiles(t))
	network := busybox.with(t, networkFiles(t))
	agnhost := network.with(t, agnhostFiles(t, tools)).running("/agnhost", "pause")
	nginx := busybox.with(t, nginxFiles(t, tools)).running("", "nginx")
	picture := func(name string) standIn {
		return agnhost.running("/agnhost", "test-webserver").with(t, files{
			"data.json":   copyOf(t, 0o644, tools, name, "data.json"),
			name + ".jpg": copyOf(t, 0o644, tools, name, name+".jpg"),
		})
	}
	return map[images.ImageID]standIn{
		images.Agnhost:         agnhost,
		images.AgnhostPrev:     agnhost,
		images.APIServer:       busybox.with(t, files{"sample-apiserver": program("sample-apiserver")}).running("/sample-apiserver", ""),
		images.BusyBox:         busybox,
		images.Etcd:            busybox.with(t, files{"usr/local/bin/etcd": program("etcd")}).running("", "etcd"),
		images.GlibcDnsTesting: network,
		images.Kitten:          picture("kitten"),
		images.Nautilus:        picture("nautilus"),
		images.Nginx:           nginx,
		images.NginxNew:        nginx,
		images.Nonewprivs:      busybox.with(t, files{"usr/local/bin/nnp": copyOf(t, 0o6755, tools, "nonewprivs")}).running("", "nnp"),
		images.NonRoot:         {layers: busybox.layers, cmd: "sh", user: "1234"},
		images.Pause:           standIn{entrypoint: "/pause", user: "65535:65535"}.with(t, files{"pause": program("pause")}),
	}
}

const (
	users  = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
	groups = "root:x:0:\nnogroup:x:65534:\n"
)

func busyboxFiles(t *testing.T) files {
	t.Helper()
	f := files{
		"bin": link("usr/bin"), "sbin": link("usr/bin"), "usr/sbin": link("bin"), "lib": link("usr/lib"), "lib64": link("usr/lib64"),
		"root": directory(0o700), "home": directory(0o755), "var": directory(0o755), "tmp": directory(0o1777),
		"etc/passwd": text(users), "etc/group": text(groups), "etc/nsswitch.conf": text("hosts: files dns\n"),
	}
	applets, err := exec.Command("/bin/busybox", "--list").Output()
	cluster.Must(t, err)
	for applet := range strings.FieldsSeq(string(applets)) {
		f["usr/bin/"+applet] = link("busybox")
	}
	f.addProgram(t, "busybox", "/bin/busybox")
	// Debian's busybox shell runs its own nc, nslookup and env, whatever is on PATH, and hides some variables from them.
	f.addProgram(t, "bash", "/bin/bash")
	f["usr/bin/sh"] = link("bash")
	return f
}

func networkFiles(t *testing.T) files {
	t.Helper()
	f := files{}
	f.addProgram(t, "nc", "/bin/nc.openbsd")
	for _, name := range []string{"curl", "dig", "getent", "ip", "nslookup", "ss"} {
		source, err := exec.LookPath(name)
		cluster.Must(t, err)
		f.addProgram(t, name, source)
	}
	return f
}

func agnhostFiles(t *testing.T, tools string) files {
	t.Helper()
	return files{
		"agnhost":       copyOf(t, 0o755, tools, "agnhost"),
		"agnhost-2":     link("agnhost"),
		"localhost.crt": copyOf(t, 0o644, tools, "porter/localhost.crt"),
		"localhost.key": copyOf(t, 0o644, tools, "porter/localhost.key"),
		"uploads":       directory(0o755),
		"etc/passwd":    text(users + "user-defined-in-image:x:1000:1000::/home:/bin/sh\n"),
		"etc/group":     text(groups + "user-defined-in-image:x:1000:\ngroup-defined-in-image:x:50000:user-defined-in-image\n"),
		// The test of image volumes looks for the name of upstream's base here, to see that a lower layer is mounted.
		"etc/os-release": text("NAME=\"Debian's programs, standing in for Alpine Linux\"\n"),
	}
}

func nginxFiles(t *testing.T, tools string) files {
	t.Helper()
	f := files{
		"etc/nginx/nginx.conf": text("daemon off;\npid /tmp/nginx.pid;\nevents {}\n" +
			"http { access_log /dev/stdout; server { listen 80; root /usr/share/nginx/html; } }\n"),
		"usr/share/nginx/html/index.html": text("Welcome to nginx!\n"),
		"var/lib/nginx":                   directory(0o755),
		"var/log/nginx":                   directory(0o755),
	}
	f.addProgram(t, "nginx", tools+"/nginx")
	return f
}
