package conformance

import (
	"archive/tar"
	"bytes"
	"maps"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"metropolis.local/metropolis/test/internal/cluster"
)

// files is the contents of a layer, by path with no leading slash. All of it belongs to root.
type files map[string]file

type file struct {
	kind byte
	mode int64
	data string // a file's contents, or a link's target
}

func text(data string) file     { return file{tar.TypeReg, 0o644, data} }
func link(target string) file   { return file{tar.TypeSymlink, 0o777, target} }
func directory(mode int64) file { return file{tar.TypeDir, mode, ""} }

func copyOf(t *testing.T, mode int64, source ...string) file {
	t.Helper()
	data, err := os.ReadFile(path.Join(source...))
	if err != nil {
		t.Fatalf("%v: run `make conformance-tools`", err)
	}
	return file{tar.TypeReg, mode, string(data)}
}

// addProgram copies a program of the host to /usr/bin, with the libraries that it loads.
func (f files) addProgram(t *testing.T, name, source string) {
	t.Helper()
	f["usr/bin/"+name] = copyOf(t, 0o755, source)
	ldd := exec.Command("ldd", source)
	ldd.Env = []string{"LC_ALL=C"}
	out, err := ldd.CombinedOutput()
	if err != nil && !bytes.Contains(out, []byte("not a dynamic executable")) || bytes.Contains(out, []byte("not found")) {
		t.Fatalf("listing the libraries of %s: %v\n%s", source, err, out)
	}
	for library := range strings.FieldsSeq(string(out)) {
		if path.IsAbs(library) {
			f["usr"+strings.TrimPrefix(library, "/usr")] = copyOf(t, 0o755, library)
		}
	}
}

// layer is not compressed, since it travels no further than the bridge.
func (f files) layer(t *testing.T) v1.Layer {
	t.Helper()
	all := files{}
	for name := range f {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			all[dir] = directory(0o755)
		}
	}
	maps.Copy(all, f)
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		entry := all[name]
		header := &tar.Header{Name: name, Typeflag: entry.kind, Mode: entry.mode}
		if entry.kind == tar.TypeSymlink {
			header.Linkname = entry.data
		} else {
			header.Size = int64(len(entry.data))
		}
		cluster.Must(t, w.WriteHeader(header))
		_, err := w.Write([]byte(entry.data[:header.Size]))
		cluster.Must(t, err)
	}
	cluster.Must(t, w.Close())
	return static.NewLayer(archive.Bytes(), types.OCIUncompressedLayer)
}
