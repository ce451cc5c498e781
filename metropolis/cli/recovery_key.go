package cli

import (
	"fmt"
	"os"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/internal/control/backup"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// keyUsage describes --key.
const keyUsage = "the file with the recovery key; - reads stdin (default: those that bootstraps saved here)"

// recoveryKeys loads the key that --key names. Without one it loads all that bootstraps have saved
// here, since the cluster in question need not be the current one, or exist any more.
func (e *environment) recoveryKeys(flag string) (backup.Keys, error) {
	if flag != "" {
		key, err := e.readRecoveryKey(flag)
		return backup.Keys{key}, err
	}
	store, err := contexts.DefaultStore()
	if err != nil {
		return nil, err
	}
	keys, _ := e.savedRecoveryKeys(store)
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s holds no recovery key: name the file that you keep offline with --key", store.RecoveryKeyDir())
	}
	return keys, nil
}

// savedRecoveryKeys returns the keys in store with their paths, and warns of any that it cannot read.
func (e *environment) savedRecoveryKeys(store contexts.Store) (keys backup.Keys, paths []string) {
	all, err := store.RecoveryKeyPaths()
	if err != nil {
		e.warnf("%v", err)
	}
	for _, path := range all {
		if key, err := e.readRecoveryKey(path); err != nil {
			e.warnf("%v", err)
		} else {
			keys, paths = append(keys, key), append(paths, path)
		}
	}
	return keys, paths
}

func (e *environment) readRecoveryKey(path string) (*backup.Key, error) {
	source := e.stdin
	if path != "-" {
		f, err := os.Open(path)
		if err != nil {
			return nil, fmt.Errorf("reading the recovery key: %w", err)
		}
		defer func() { _ = f.Close() }()
		source = f
	}
	key, err := backup.ReadKey(source)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}

// announceRecoveryKey tells the user of a new cluster's recovery key.
func (e *environment) announceRecoveryKey(store contexts.Store, cluster string, recovery *storedv1.Recovery) error {
	recipient, err := backup.ParseRecipient(recovery.GetRecipient())
	if err != nil {
		return err
	}
	path := store.RecoveryKeyPath(cluster, recipient.KeyID())
	if _, err := os.Stat(path); err != nil {
		e.notef("The recovery key is still %s, which has been moved from %s.", recipient.KeyID(), path)
		return nil
	}
	e.notef("The recovery key is in %s\n"+
		"Keep it offline. Nothing else opens this cluster's backups, and whoever has it can become an admin.", path)
	return nil
}
