package backup

import (
	"bytes"
	"io"
	"testing"

	"filippo.io/age"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// FuzzRead encrypts its input, since anyone can encrypt to a recovery key, and age would let no other change through.
func FuzzRead(f *testing.F) {
	key := must(NewKey())
	var file bytes.Buffer
	must(0, Write(&file, key.Recipient(), &storedv1.Manifest{Version: "v1"}, bytes.NewReader(bytes.Repeat([]byte("snapshot"), 100))))
	plain := must(io.ReadAll(must(age.Decrypt(&file, key))))
	f.Add(plain)
	f.Add(plain[:len(plain)/2])
	f.Fuzz(func(t *testing.T, plain []byte) {
		var file bytes.Buffer
		sealed := must(age.Encrypt(&file, key.Recipient()))
		must(sealed.Write(plain))
		must(0, sealed.Close())
		whole := file.Bytes()
		if manifest, err := Read(bytes.NewReader(whole), key, io.Discard); (err == nil) == (manifest == nil) || manifest.GetFormat() > format {
			t.Errorf("read %v, with the error %v", manifest, err)
		}
		if _, err := Read(bytes.NewReader(whole[:len(whole)-1]), key, io.Discard); err == nil {
			t.Error("a file that lacks its last byte passed")
		}
	})
}

func FuzzReadKey(f *testing.F) {
	f.Add(must(NewKey()).Text("prod"))
	f.Add([]byte("\ufeff# a comment\r\nAGE-SECRET-KEY-1\r\n"))
	f.Fuzz(func(t *testing.T, text []byte) {
		key, err := ReadKey(bytes.NewReader(text))
		if err != nil {
			return
		}
		if again, err := ReadKey(bytes.NewReader(key.Text("prod"))); err != nil || again.Recipient().KeyID() != key.Recipient().KeyID() {
			t.Errorf("it was not read back as the same key: %v", err)
		}
	})
}
