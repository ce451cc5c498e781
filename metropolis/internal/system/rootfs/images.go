//go:build linux

package main

import (
	"archive/tar"
	"bytes"
	_ "embed"
	"fmt"
	"io"
	"io/fs"
	"os/exec"
	"runtime"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

//go:embed demo.sh
var demoScript string

// pauseImage adds the image that holds each pod's namespaces.
func (t tree) pauseImage(program string) error {
	files := tree{}
	if err := files.copy("pause", program, 0o755); err != nil {
		return err
	}
	return t.image("pause", files, v1.Config{Entrypoint: []string{"/pause"}, User: "65535:65535"})
}

// demoImage adds an image to try a cluster with. It has no entry point, so that
// a pod's arguments replace the web server.
func (t tree) demoImage() error {
	files, err := demoRoot()
	if err != nil {
		return err
	}
	return t.image("demo", files, v1.Config{
		Cmd:          []string{"/usr/bin/demo"},
		Env:          []string{"PATH=/usr/bin"},
		ExposedPorts: map[string]struct{}{"8080/tcp": {}},
	})
}

func demoRoot() (tree, error) {
	const busybox = "/bin/busybox"
	t := newRoot()
	if err := t.hostProgram("busybox-static", busybox); err != nil {
		return nil, err
	}
	applets, err := exec.Command(busybox, "--list").Output()
	if err != nil {
		return nil, fmt.Errorf("listing the applets of %s: %w", busybox, err)
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			t.link("usr/bin/"+applet, "busybox")
		}
	}
	t.dirs("root", "var")
	t.add("tmp", entry{mode: fs.ModeDir | fs.ModeSticky | 0o777})
	t.add("usr/bin/demo", entry{0o755, []byte(demoScript)})
	t.text("www/index.html", "Hello from Metropolis.\n")
	t.link("www/hostname", "/etc/hostname")
	return t, nil
}

// image adds an archive that containerd imports as metropolis.local/NAME:1.
func (t tree) image(imageName string, files tree, config v1.Config) error {
	tag, err := name.NewTag("metropolis.local/" + imageName + ":1")
	if err != nil {
		return err
	}
	contents, err := files.tar()
	if err != nil {
		return err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(contents)), nil
	})
	if err != nil {
		return err
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Config: config, RootFS: v1.RootFS{Type: "layers"},
	})
	if err != nil {
		return err
	}
	if image, err = mutate.AppendLayers(image, layer); err != nil {
		return err
	}
	var archive bytes.Buffer
	if err := tarball.Write(tag, image, &archive); err != nil {
		return err
	}
	t.add("usr/share/metropolis/images/"+imageName+".tar", entry{0o644, archive.Bytes()})
	return nil
}

// tar archives the tree with no times and no owners' names.
func (t tree) tar() ([]byte, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, path := range t.names() {
		e := t[path]
		header := &tar.Header{Name: path, Mode: int64(e.mode.Perm())}
		if e.mode&fs.ModeSticky != 0 {
			header.Mode |= 0o1000
		}
		switch e.mode.Type() {
		case fs.ModeDir:
			header.Typeflag = tar.TypeDir
		case fs.ModeSymlink:
			header.Typeflag, header.Linkname = tar.TypeSymlink, string(e.data)
		default:
			header.Typeflag, header.Size = tar.TypeReg, int64(len(e.data))
		}
		if err := w.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := w.Write(e.data[:header.Size]); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return archive.Bytes(), err
}
