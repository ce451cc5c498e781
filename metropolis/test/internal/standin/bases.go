package standin

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
)

// Every base has these in /etc/passwd and /etc/group.
const (
	Users  = "root:x:0:0:root:/root:/bin/sh\nwww-data:x:33:33:www-data:/var/www:/bin/false\nnobody:x:65534:65534:nobody:/:/bin/false\n"
	Groups = "root:x:0:\nwww-data:x:33:\nnogroup:x:65534:\n"
)

// Tool returns the path of something that `make conformance-tools` has gathered.
func Tool(t *testing.T, name string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join("../../../out/tools/conformance", name))
	cluster.Must(t, err)
	return path
}

// Busybox is Debian's, with an unpatched shell.
func Busybox(t *testing.T) Image {
	t.Helper()
	f := Files{
		"bin": Link("usr/bin"), "sbin": Link("usr/bin"), "usr/sbin": Link("bin"), "lib": Link("usr/lib"), "lib64": Link("usr/lib64"),
		"root": Directory(0o700), "home": Directory(0o755), "var": Directory(0o755), "tmp": Directory(0o1777),
		"etc/passwd": Text(Users), "etc/group": Text(Groups), "etc/nsswitch.conf": Text("hosts: files dns\n"),
	}
	applets, err := exec.Command(Tool(t, "busybox"), "--list").Output()
	cluster.Must(t, err)
	for applet := range strings.FieldsSeq(string(applets)) {
		f["usr/bin/"+applet] = Link("busybox")
	}
	f.AddProgram(t, "busybox", Tool(t, "busybox"))
	f.AddProgram(t, "sh", Tool(t, "ash"))
	f.AddProgram(t, "bash", "/bin/bash")
	return Image{}.Running("", "sh").With(t, f)
}

// Nginx serves its welcome on a port.
func Nginx(t *testing.T, port int) Image {
	t.Helper()
	f := Files{
		"etc/nginx/nginx.conf": Text(fmt.Sprintf("daemon off;\npid /var/run/nginx.pid;\nevents {}\n"+
			"http { access_log /dev/stdout; server { listen %d; root /usr/share/nginx/html; } }\n", port)),
		"usr/share/nginx/html/index.html": Text("Welcome to nginx!\n"),
		"var/lib/nginx":                   Directory(0o755),
		"var/log/nginx":                   Directory(0o755),
		"var/run":                         Directory(0o1777),
	}
	f.AddProgram(t, "nginx", Tool(t, "nginx"))
	return Busybox(t).With(t, f).Running("", "nginx")
}

// NoNewPrivs says whether it gained its owner's rights.
func NoNewPrivs(t *testing.T) Image {
	t.Helper()
	return Busybox(t).With(t, Files{"usr/local/bin/nnp": CopyOf(t, 0o6755, Tool(t, "nonewprivs"))}).Running("", "nnp")
}

// Pause does nothing.
func Pause(t *testing.T) Image {
	t.Helper()
	return Image{}.With(t, Files{"pause": CopyOf(t, 0o755, Tool(t, "pause"))}).Running("/pause", "").As("65535:65535")
}
