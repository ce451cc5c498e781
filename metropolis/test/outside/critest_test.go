package outside

import (
	"encoding/xml"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/standin"
)

var focus = flag.String("focus", "", "run only those of critest's tests that match this `regexp`")

// excused matches the tests that no cluster here could pass. docs/conformance.md gives the reasons.
var excused = regexp.MustCompile(`AppArmor|NRI plugin synchronization|public image with digest|should return image digest in ContainerStatus mounts`)

func criImages(t *testing.T) map[string]v1.Image {
	const tools = "k8s-staging-cri-tools/"
	programs := standin.Files{}
	// Debian's busybox lacks the first two. A test masks ls, which through a link would mask all of busybox.
	for _, name := range []string{"ipcs", "pgrep", "ls"} {
		programs.AddProgram(t, name, "/usr/bin/"+name)
	}
	busybox := standin.Busybox(t).With(t, programs)
	grouped := busybox.As("1000").With(t, standin.Files{
		"etc/passwd": standin.Text(standin.Users + "default-user:x:1000:1000::/home:/bin/sh\n"),
		"etc/group":  standin.Text(standin.Groups + "default-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n"),
	})
	httpd := standin.Nginx(t, 80).With(t, standin.Files{"start": standin.Text("echo standing in for httpd; exec nginx")}).Running("", "sh /start")
	images := map[string]standin.Image{
		"pause:3.9":                              standin.Pause(t),
		"e2e-test-images/busybox:1.29-2":         busybox,
		"e2e-test-images/nginx:1.14-2":           standin.Nginx(t, 80),
		"e2e-test-images/httpd:2.4.39-4":         httpd,
		"e2e-test-images/nonewprivs:1.3":         standin.NoNewPrivs(t),
		tools + "hostnet-nginx-amd64":            standin.Nginx(t, 12003),
		tools + "test-image-predefined-group":    grouped,
		tools + "test-image-user-uid":            busybox.As("1002"),
		tools + "test-image-user-username":       busybox.As("www-data"),
		tools + "test-image-user-uid-group":      busybox.As("1003:1004"),
		tools + "test-image-user-username-group": busybox.As("www-data:1004"),
	}
	for _, name := range []string{"1", "2", "3", "latest", "tag:test", "tag:all"} {
		images[tools+"test-image-"+name] = busybox
	}
	built := map[string]v1.Image{}
	for name, image := range images {
		built[name] = image.Build(t, name)
	}
	for _, tag := range []string{"1", "2", "3"} {
		built[tools+"test-image-tags:"+tag] = busybox.Build(t, "test-image-tags")
	}
	return built
}

// TestCRI runs cri-tools' critest inside a worker, against the two sockets that its kubelet uses.
func TestCRI(t *testing.T) {
	c := cluster.New(t)
	file := standin.Serve(t, criImages(t))
	c.Up(t, "--config "+cluster.File(t, "cluster.yaml", file))
	// A kubelet ends the pods that it does not know, so it is given a value on which it cannot start.
	c.Metroctl(t, "cluster config set --yes --no-wait", cluster.File(t, "cluster.yaml", file+"extraArgs: {kubelet: [--eviction-hard=none]}"))
	cluster.Eventually(t, "the kubelet to fail", func() error {
		return cluster.Contains(c.Metroctl(t, "node logs node-1 roleserver.worker.kubelet"), "eviction-hard")
	})

	node := c.Node(t, "node-1")
	for name, source := range map[string]string{"critest": standin.Tool(t, "../critest"), "ipcmk": "/usr/bin/ipcmk", "sleep": "/bin/sleep"} {
		program, err := os.ReadFile(source)
		cluster.Must(t, err)
		cluster.Must(t, os.WriteFile(node.Path("/opt/"+name), program, 0o755))
	}
	critest := exec.CommandContext(t.Context(), "nsenter", "--target", fmt.Sprint(node.PID), "--mount", "--net", "--pid", "--ipc", "--uts", "--root", "--wd",
		"/opt/critest", "--runtime-endpoint=unix:///run/containerd/containerd.sock", "--image-endpoint=unix:///run/metropolis/worker/images.sock",
		"--nri-socket=/run/nri/nri.sock", "--ginkgo.no-color", "--ginkgo.junit-report=/opt/report.xml", "--ginkgo.focus="+*focus)
	critest.Env = []string{"PATH=/opt:/usr/bin"}
	output, failure := critest.CombinedOutput()
	data, err := os.ReadFile(node.Path("/opt/report.xml"))
	if err != nil {
		t.Fatalf("critest left no report: %v\n%s", failure, output)
	}
	var report struct {
		Cases []struct {
			Name    string `xml:"name,attr"`
			Status  string `xml:"status,attr"`
			Failure string `xml:"failure"`
			Skipped struct {
				Message string `xml:"message,attr"`
			} `xml:"skipped"`
		} `xml:"testsuite>testcase"`
	}
	cluster.Must(t, xml.Unmarshal(data, &report))
	var passed, ran int
	for _, test := range report.Cases {
		if !strings.HasPrefix(test.Name, "[It] ") || strings.Contains(test.Name, " benchmark about ") || test.Skipped.Message == "skipped" && *focus != "" {
			continue
		}
		switch ran++; {
		case test.Status == "passed":
			passed++
		case excused.MatchString(test.Name):
			t.Logf("excused: %s", test.Name)
		default:
			t.Errorf("%s\n%.1000s", test.Name, test.Failure+test.Skipped.Message)
		}
	}
	if t.Logf("%d of %d passed", passed, ran); passed == 0 {
		t.Errorf("%s", output)
	}
}
