//go:build unix

package storage

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func saved(t testing.TB, m proto.Message) (path string, data []byte) {
	path = filepath.Join(t.TempDir(), "file")
	must(0, Save(path, m))
	return path, must(os.ReadFile(path))
}

func TestSaveReplacesAndEraseRemoves(t *testing.T) {
	path, _ := saved(t, &storedv1.User{Name: "old"})
	for _, want := range []*storedv1.User{{Name: "new"}, {}} {
		must(0, Save(path, want))
		var got storedv1.User
		if err := Load(path, &got); err != nil || !proto.Equal(&got, want) {
			t.Errorf("loaded %v, %v; want %v", &got, err, want)
		}
	}
	if mode := must(os.Stat(path)).Mode(); mode != 0o600 {
		t.Errorf("the mode is %v", mode)
	}
	if err := Load(path, &storedv1.Tombstone{}); !errors.Is(err, ErrDamaged) {
		t.Errorf("loading it as another type: %v", err)
	}
	if err := errors.Join(Erase(path), Erase(path)); err != nil {
		t.Error(err)
	}
	if err := Load(path, &storedv1.User{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("loading an erased file: %v", err)
	}
	if left := must(os.ReadDir(filepath.Dir(path))); len(left) != 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestEveryFlipAndCutIsDetectedOrHarmless(t *testing.T) {
	for _, want := range []*storedv1.Membership{{MemberId: 7, Certificate: []byte("certificate"), Joined: true}, {}} {
		path, data := saved(t, want)
		try := func(what string, at int, damaged []byte) {
			must(0, os.WriteFile(path, damaged, 0o600))
			var got storedv1.Membership
			if err := Load(path, &got); !errors.Is(err, ErrDamaged) && (err != nil || !proto.Equal(&got, want)) {
				t.Errorf("%s %d: loaded {%v}, %v", what, at, &got, err)
			}
		}
		for length := range data {
			try("cut at byte", length, data[:length])
		}
		for bit := range 8 * len(data) {
			flipped := bytes.Clone(data)
			flipped[bit/8] ^= 1 << (bit % 8)
			try("flipped bit", bit, flipped)
		}
	}
}

func TestNewerFormatIsLeftAlone(t *testing.T) {
	path, content := filepath.Join(t.TempDir(), "file"), []byte("anything")
	data := must(proto.Marshal(&storedv1.File{Format: format + 1, Type: "later.User", Content: content, Checksum: checksum(format+1, content)}))
	must(0, os.WriteFile(path, data, 0o600))
	if err := LoadReplaceable(path, &storedv1.User{}, zap.NewNop()); !errors.Is(err, ErrNewerFormat) {
		t.Errorf("got %v", err)
	}
	if after, err := os.ReadFile(path); !bytes.Equal(after, data) {
		t.Errorf("the file has changed: %v", err)
	}
}

func TestDamagedFileIsSetAside(t *testing.T) {
	path, data := saved(t, &storedv1.User{Name: "name"})
	must(0, os.WriteFile(path, data[1:], 0o600))
	for range 2 {
		var got storedv1.User
		if err := LoadReplaceable(path, &got, zap.NewNop()); err != nil || got.GetName() != "" {
			t.Errorf("loaded %v, %v", &got, err)
		}
	}
	if aside := must(filepath.Glob(path + "*")); len(aside) != 1 || aside[0] == path || !bytes.Equal(must(os.ReadFile(aside[0])), data[1:]) {
		t.Errorf("want the damaged file under another name, found %v", aside)
	}
}

func TestDerivedFileIsPrivate(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "directory", "file")
	must(0, WriteDerived(path, []byte("the first")))
	must(0, WriteDerived(path, []byte("next")))
	if data, mode := must(os.ReadFile(path)), must(os.Stat(path)).Mode(); string(data) != "next" || mode != 0o600 {
		t.Errorf("it holds %q with the mode %v", data, mode)
	}
}

// A file is read, or is refused in one of the two ways that callers tell apart.
func FuzzLoad(f *testing.F) {
	path, data := saved(f, &storedv1.User{Name: "alice"})
	f.Add(data)
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, data []byte) {
		must(0, os.WriteFile(path, data, 0o600))
		var got storedv1.User
		if err := Load(path, &got); err != nil && !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNewerFormat) {
			t.Error(err)
		}
	})
}
