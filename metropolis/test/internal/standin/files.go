// Package standin makes container images from this machine's programs, since no test reaches a public registry.
package standin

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

// Files is the contents of a layer, by path with no leading slash. All of it belongs to root.
type Files map[string]File

// A File is one entry of a layer.
type File struct {
	kind byte
	mode int64
	data string // a file's contents, or a link's target
}

// Text is a file that anyone may read.
func Text(data string) File { return File{tar.TypeReg, 0o644, data} }

// Link is a symbolic one.
func Link(target string) File { return File{tar.TypeSymlink, 0o777, target} }

// Directory is an empty one.
func Directory(mode int64) File { return File{tar.TypeDir, mode, ""} }

// CopyOf is a file of this machine, at a path given in parts.
func CopyOf(t *testing.T, mode int64, source ...string) File {
	t.Helper()
	data, err := os.ReadFile(path.Join(source...))
	if err != nil {
		t.Fatalf("%v: run `make cluster-tools`", err)
	}
	return File{tar.TypeReg, mode, string(data)}
}

// AddProgram copies a program of the host to /usr/bin, with the libraries that it loads.
func (f Files) AddProgram(t *testing.T, name, source string) {
	t.Helper()
	f["usr/bin/"+name] = CopyOf(t, 0o755, source)
	f.AddLibraries(t, source)
}

// AddLibraries copies those that a program or another library loads.
func (f Files) AddLibraries(t *testing.T, source string) {
	t.Helper()
	ldd := exec.Command("ldd", source)
	ldd.Env = []string{"LC_ALL=C"}
	out, err := ldd.CombinedOutput()
	if err != nil && !bytes.Contains(out, []byte("not a dynamic executable")) || bytes.Contains(out, []byte("not found")) {
		t.Fatalf("listing the libraries of %s: %v\n%s", source, err, out)
	}
	for library := range strings.FieldsSeq(string(out)) {
		if path.IsAbs(library) {
			f["usr"+strings.TrimPrefix(library, "/usr")] = CopyOf(t, 0o755, library)
		}
	}
}

// layer is not compressed, since it travels no further than the bridge.
func (f Files) layer(t *testing.T) v1.Layer {
	t.Helper()
	all := Files{}
	for name := range f {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			all[dir] = Directory(0o755)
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
