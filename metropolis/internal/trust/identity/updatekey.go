package identity

import (
	"crypto/ed25519"
	"encoding/base64"
	"fmt"
	"strings"
)

const updateKeyPrefix = "ed25519:"

// UpdateKeyText spells a key that signs bundles, as the cluster file does.
func UpdateKeyText(key ed25519.PublicKey) string {
	return updateKeyPrefix + base64.RawURLEncoding.EncodeToString(key)
}

// CheckUpdateKey accepts only what UpdateKeyText returns, so that keys can be compared as text.
func CheckUpdateKey(text string) error {
	key, _ := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(text, updateKeyPrefix)) // A failure shows below.
	if len(key) != ed25519.PublicKeySize || UpdateKeyText(key) != text {
		// It is not quoted, since it may be a private key.
		return fmt.Errorf("want a public key as `make bundle` prints it: %s and 43 characters", updateKeyPrefix)
	}
	return nil
}
