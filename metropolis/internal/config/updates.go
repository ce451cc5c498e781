package config

import (
	"fmt"

	"metropolis.local/metropolis/internal/trust/identity"
)

const maxUpdateKeys = 32

func checkUpdateKeys(keys []string) error {
	if len(keys) > maxUpdateKeys {
		return fmt.Errorf("there are %d, and the limit is %d", len(keys), maxUpdateKeys)
	}
	for i, key := range keys {
		if err := identity.CheckUpdateKey(key); err != nil {
			return fmt.Errorf("key %d: %w", i+1, err)
		}
	}
	return nil
}
