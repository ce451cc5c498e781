package snapshots

import "context"

// Requests is how a Schedule is asked for a snapshot ahead of its time.
type Requests chan chan<- error

// Take returns once a snapshot that began after the call is in the store.
func (r Requests) Take(ctx context.Context) error {
	result := make(chan error, 1)
	select {
	case r <- result:
	case <-ctx.Done():
		return ctx.Err()
	}
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
