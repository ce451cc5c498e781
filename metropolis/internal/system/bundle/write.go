package bundle

import (
	"archive/zip"
	"bytes"
	"crypto/ed25519"
	"io"
	"maps"
	"slices"

	"metropolis.local/metropolis/internal/version"
	pb "metropolis.local/proto/metropolis/v1"
)

// Write makes a bundle of parts, by name. The same inputs give the same bytes.
func Write(w io.Writer, key ed25519.PrivateKey, release *pb.Release, parts map[string][]byte) error {
	manifest := &pb.BundleManifest{Format: format, Release: release, Parts: map[string]*pb.BundleManifest_Part{}}
	for name, data := range parts {
		manifest.Parts[name], _ = describe(bytes.NewReader(data)) // Memory does not fail.
	}
	text, err := version.Encode(manifest)
	if err != nil {
		return err
	}
	files := maps.Clone(parts)
	files[manifestName] = text
	files[signatureName] = slices.Concat([]byte(key.Public().(ed25519.PublicKey)), ed25519.Sign(key, append([]byte(signedPrefix), text...)))

	archive := zip.NewWriter(w)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		file, err := archive.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Store})
		if err != nil {
			return err
		}
		if _, err := file.Write(files[name]); err != nil {
			return err
		}
	}
	return archive.Close()
}
