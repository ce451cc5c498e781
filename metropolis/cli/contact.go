package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/client"
)

// firstContact claims the cluster of a pending context at --endpoints, and pins its CA. It waits
// for the node to boot. It does nothing for any other context, so a CA is never replaced.
func (e *environment) firstContact(ctx context.Context, store contexts.Store, name string) error {
	if _, err := store.Load(name); !errors.Is(err, contexts.ErrPending) || len(e.endpoints) == 0 {
		return nil
	}
	pending, err := store.Pending(name)
	if err != nil {
		return err
	}
	ctx, cancel := e.limit(ctx, changeTimeout)
	defer cancel()
	e.progressf("Waiting for the new cluster at %s", strings.Join(e.endpoints, ", "))
	creds, err := claimAny(ctx, e.endpoints, pending)
	if err != nil {
		return fmt.Errorf("context %s: %w", name, err)
	}
	if err := store.Pin(&contexts.Context{Name: name, Credentials: creds, Memory: contexts.Memory{Directory: client.Directory{Endpoints: e.endpoints}}}); err != nil {
		return err
	}
	e.notef("The cluster has proved that it is the one you installed. Context %s now trusts it and no other.", name)
	return nil
}

// claimAny returns the owner's credentials from the first endpoint to prove that it knows the secret.
func claimAny(ctx context.Context, endpoints []string, owner *contexts.Pending) (client.Credentials, error) {
	creds, errs := firstSuccess(ctx, endpoints, func(ctx context.Context, endpoint string) (client.Credentials, error) {
		return client.Claim(ctx, endpoint, owner.Key, owner.Secret)
	})
	return creds, errors.Join(errs...)
}
