package backup

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"regexp"

	"filippo.io/age"
)

// keyStanza is the line of an age header that names the key. Other readers of age pass over it.
const keyStanza = "metropolis-key"

var validKeyID = regexp.MustCompile(`^[0-9a-f]{12}$`)

// Recipient is the public half of a recovery key. What is encrypted to it names the key.
type Recipient struct{ *age.X25519Recipient }

// ParseRecipient reads what String returns.
func ParseRecipient(text string) (Recipient, error) {
	parsed, err := age.ParseX25519Recipient(text)
	if err != nil {
		return Recipient{}, errors.New("the public half of the recovery key is missing or malformed")
	}
	return Recipient{parsed}, nil
}

// KeyID is a short name for the key, by which people match it to a backup.
func (r Recipient) KeyID() string {
	sum := sha256.Sum256([]byte(r.String()))
	return hex.EncodeToString(sum[:6])
}

// Wrap implements age.Recipient.
func (r Recipient) Wrap(fileKey []byte) ([]*age.Stanza, error) {
	stanzas, err := r.X25519Recipient.Wrap(fileKey)
	return append(stanzas, &age.Stanza{Type: keyStanza, Args: []string{r.KeyID()}}), err
}

// KeyID returns the ID of the key that a backup says it needs, or "" if r holds no backup.
func KeyID(r io.Reader) string {
	var needed keyFinder
	_, _ = age.Decrypt(r, &needed) // It cannot succeed, but reads the header.
	return needed.id
}

// keyFinder is an age.Identity that opens nothing, and notes which key would.
type keyFinder struct{ id string }

func (f *keyFinder) Unwrap(stanzas []*age.Stanza) ([]byte, error) {
	for _, s := range stanzas {
		if s.Type == keyStanza && len(s.Args) == 1 && validKeyID.MatchString(s.Args[0]) {
			f.id = s.Args[0]
		}
	}
	return nil, age.ErrIncorrectIdentity
}
