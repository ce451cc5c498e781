// Package support writes the archive that `cluster support` collects.
//
// Secrets are kept out twice. What can hold one is not asked for, or is reduced to a list of fields
// that cannot. And all text is scrubbed on its way in, since programs log what they like.
//
// A bundle appears whole or not at all, and lists what is missing from it.
package support

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	formatVersion = 1
	// root is the archive's one directory. It is also gzip's comment, by which a bundle is known.
	root = "metropolis-support"
)

// Bundle is an archive that is being written. It is safe for concurrent use.
type Bundle struct {
	path    string
	created time.Time
	scrub   scrubber

	mu      sync.Mutex // guards the rest
	file    *os.File
	gzip    *gzip.Writer
	tar     *tar.Writer
	err     error // the first failure to write
	missing []Gap
}

// Gap is something that could not be collected, or not all of it.
type Gap struct {
	Path  string `json:"path"`
	Cause string `json:"cause"`
}

// Create starts a bundle that Commit will put at path. It replaces an earlier bundle, and no other file.
func Create(path string) (*Bundle, error) {
	if err := checkReplaceable(path); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*")
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, fmt.Errorf("cannot write %s: %w", path, failure.Err)
	} else if err != nil {
		return nil, err
	}
	b := &Bundle{path: path, created: time.Now().Truncate(time.Second), scrub: newScrubber(), file: file, gzip: gzip.NewWriter(file), missing: []Gap{}}
	b.gzip.Comment, b.tar = root, tar.NewWriter(b.gzip)
	return b, nil
}

func checkReplaceable(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if info.Mode().IsRegular() {
		old, err := os.Open(path)
		if err != nil {
			return err
		}
		defer old.Close()
		if header, err := gzip.NewReader(old); info.Size() == 0 || err == nil && header.Comment == root {
			return nil
		}
	}
	return fmt.Errorf("%s exists, and is not a support bundle; choose another name", path)
}

// AddText adds a file of lines.
func (b *Bundle) AddText(path, text string) { b.AddBinary(path, []byte(b.scrub.text(text))) }

// AddJSON adds a value that encoding/json accepts.
func (b *Bundle) AddJSON(path string, value any) {
	data, err := b.encode(value)
	if err != nil {
		b.Miss(path, err.Error())
		return
	}
	b.AddBinary(path, data)
}

// encode scrubs strings one by one, since scrubbing the document could break it.
func (b *Bundle) encode(value any) ([]byte, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	var tree any
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&tree); err != nil {
		return nil, err
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err = encoder.Encode(b.scrub.tree(tree))
	return out.Bytes(), err
}

// AddBinary adds a file that is not scrubbed, and so must be of a kind that holds no data.
func (b *Bundle) AddBinary(path string, data []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		b.err = b.tar.WriteHeader(&tar.Header{Name: root + "/" + path, Mode: 0o600, Size: int64(len(data)), ModTime: b.created})
	}
	if b.err == nil {
		_, b.err = b.tar.Write(data)
	}
}

// Miss records that something could not be collected.
func (b *Bundle) Miss(path, cause string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.missing = append(b.missing, Gap{path, b.scrub.text(cause)})
}

// Commit adds the manifest, puts the bundle in its place, and returns what it lacks. No other call
// may be under way.
func (b *Bundle) Commit(metroctlVersion string) ([]Gap, error) {
	slices.SortFunc(b.missing, func(a, b Gap) int { return strings.Compare(a.Path, b.Path) })
	b.AddJSON("manifest.json", map[string]any{"format": formatVersion, "created": b.created.UTC(), "metroctl": metroctlVersion, "missing": b.missing})
	if err := cmp.Or(b.err, b.tar.Close(), b.gzip.Close(), b.file.Sync(), b.file.Close()); err != nil {
		return nil, fmt.Errorf("cannot write %s: %w", b.path, err)
	}
	return b.missing, os.Rename(b.file.Name(), b.path)
}

// Discard removes a bundle that has not been committed.
func (b *Bundle) Discard() {
	_ = b.file.Close()
	_ = os.Remove(b.file.Name())
}
