package backup

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
)

// sampleKey guards nothing. It pins what derives from a key, which may never change.
const sampleKey = "AGE-SECRET-KEY-1QQQSYQCYQ5RQWZQFPG9SCRGWPUGPZYSNZS23V9CCRYDPK8QARC0SWRYDWG"

func TestWhatDerivesFromAKeyIsFixed(t *testing.T) {
	key := must(ReadKey(strings.NewReader(sampleKey)))
	got := fmt.Sprintf("%s %x %x", key.Recipient().KeyID(), must(key.Signer.Bytes())[:8], key.Secret[:8])
	if want := "6d152fa9c011 12fba7da2f2d6fa2 92584e32f6dc32df"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestSpellingsOfAKey(t *testing.T) {
	key := must(NewKey())
	clean := string(key.Text("prod"))
	for _, text := range []string{clean, "\ufeff" + strings.ReplaceAll(clean, "\n", " \r\n\r\n"), strings.ToLower(clean), "  " + key.identity.String()} {
		if got, err := ReadKey(strings.NewReader(text)); err != nil || !got.Signer.Equal(key.Signer) || !bytes.Equal(got.Secret, key.Secret) {
			t.Errorf("%q read as another key, or %v", text, err)
		}
	}
}

func TestMistakesInAKey(t *testing.T) {
	for _, c := range []struct{ text, want string }{
		{"", "no recovery key"},
		{"name: prod", "no recovery key"},
		{sampleKey + "\n" + sampleKey, "no recovery key"},
		{sampleKey + "\n#" + strings.Repeat("x", maxKeyFileBytes), "no recovery key"},
		{sampleKey[:len(sampleKey)-1], "mistyped"},
		{strings.Replace(sampleKey, "1QQ", "1QP", 1), "mistyped"},
	} {
		if _, err := ReadKey(strings.NewReader(c.text)); err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), sampleKey[20:30]) {
			t.Errorf("%.90q: got %v, want %q and none of the key", c.text, err, c.want)
		}
	}
}
