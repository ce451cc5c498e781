package bundle

import (
	"bytes"
	"crypto/ed25519"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "metropolis.local/proto/metropolis/v1"
)

var (
	testKey   = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	testParts = map[string][]byte{Kernel: []byte("kernel"), Initramfs: []byte("initramfs"), Options: []byte("quiet"), Root: []byte("root")}
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pack(t testing.TB, version string) []byte {
	var file bytes.Buffer
	check(t, Write(&file, testKey, &pb.Release{Version: version}, testParts))
	return file.Bytes()
}

// content returns all that a node would take from a file.
func content(t *testing.T, dir string, file []byte) (id, all string, err error) {
	path := filepath.Join(dir, "bundle")
	check(t, os.WriteFile(path, file, 0o600))
	b, err := Open(path)
	if err != nil {
		return "", "", err
	}
	defer b.Close()
	words := []string{b.Signer(), b.GetRelease().GetVersion()}
	for _, name := range []string{Kernel, Initramfs, Options, Root} {
		data, err := io.ReadAll(b.Part(name))
		check(t, err)
		words = append(words, string(data))
	}
	return b.ID(), strings.Join(words, " "), nil
}

// signed is the content of pack's v1.
const signed = "ed25519:O2onvM62pC1io6jQKm8Nc2UyFXcd4kOmOsBIoYtZ2ik v1 kernel initramfs quiet root"

func TestDamageIsRefusedOrChangesNothing(t *testing.T) {
	dir, file := t.TempDir(), pack(t, "v1")
	if _, got, err := content(t, dir, file); got != signed || !bytes.Equal(file, pack(t, "v1")) {
		t.Fatalf("got %q (%v), or other bytes the second time", got, err)
	}
	for i := range file {
		if _, _, err := content(t, dir, file[:i]); err == nil {
			t.Fatalf("the first %d bytes passed for a bundle", i)
		}
		damaged := slices.Clone(file)
		damaged[i] ^= 0x41
		if _, got, err := content(t, dir, damaged); err == nil && got != signed {
			t.Fatalf("with byte %d changed: %q", i, got)
		}
	}
}

func TestSignedManifestsThatAreRefused(t *testing.T) {
	for text, cause := range map[string]string{
		`{"format": 2}`: "its format is 2",
		`{"format": 1, "release": {"version": "v1\noptions init=/x"}}`: "is no version",
		`{"format": 1, "release": {"version": "v1"}}`:                  "lists no vmlinuz",
	} {
		_, err := ReadManifest(&pb.SignedManifest{
			Manifest: []byte(text), PublicKey: testKey.Public().(ed25519.PublicKey), Signature: ed25519.Sign(testKey, []byte(signedPrefix+text)),
		})
		if !strings.Contains(fmt.Sprint(err), cause) {
			t.Errorf("%s: got %v, want %q", text, err, cause)
		}
	}
}

func TestStoreHoldsOnlyWhatWasAnnounced(t *testing.T) {
	store, file := Store{Dir: t.TempDir()}, pack(t, "v1")
	id, _, err := content(t, t.TempDir(), file)
	check(t, err)
	holds := func(want int) {
		t.Helper()
		if files, _ := os.ReadDir(store.Dir); len(files) != want {
			t.Fatalf("the store holds %v", files)
		}
	}
	for _, wrong := range [][]byte{file[:len(file)-1], pack(t, "v2")} {
		if store.Add(id, bytes.NewReader(wrong)) == nil {
			t.Error("it took another file")
		}
	}
	holds(0)
	check(t, store.Add(id, bytes.NewReader(file)))
	check(t, os.WriteFile(store.Path("left by a crash"), nil, 0o600))
	check(t, store.KeepOnly(id))
	holds(1)
	check(t, os.Truncate(store.Path(id), 10))
	if _, err := store.Open(id); err == nil {
		t.Error("it opened a bundle that has gone bad")
	}
	holds(0)
}

// Whatever opens under the key is what the key signed.
func FuzzOpen(f *testing.F) {
	dir := f.TempDir()
	f.Add(pack(f, "v1"))
	f.Fuzz(func(t *testing.T, file []byte) {
		if _, got, err := content(t, dir, file); err == nil && got != signed {
			t.Errorf("it opens as %q", got)
		}
	})
}
