package standin

import (
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"metropolis.local/metropolis/test/internal/cluster"
)

// An Image has what a test uses of a public one, at the same paths.
type Image struct {
	layers          []v1.Layer
	entrypoint, cmd string // split at spaces
	user            string
}

// With returns the stand-in with one more layer.
func (s Image) With(t *testing.T, f Files) Image {
	t.Helper()
	s.layers = append(slices.Clip(s.layers), f.layer(t))
	return s
}

// Running returns the stand-in with another command.
func (s Image) Running(entrypoint, cmd string) Image {
	s.entrypoint, s.cmd = entrypoint, cmd
	return s
}

// As returns the stand-in for another user.
func (s Image) As(user string) Image {
	s.user = user
	return s
}

// Build labels the image with its name, which makes two versions of one image differ.
func (s Image) Build(t *testing.T, name string) v1.Image {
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

// Load puts the image on all of a cluster's workers.
func (s Image) Load(t *testing.T, c *cluster.Cluster, as string) {
	t.Helper()
	tag, err := name.NewTag(as)
	cluster.Must(t, err)
	archive := filepath.Join(t.TempDir(), "image.tar")
	cluster.Must(t, tarball.WriteToFile(archive, tag, s.Build(t, as)))
	c.Metroctl(t, "image load", archive)
}
