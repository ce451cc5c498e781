package client_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/client"
)

func TestAwaitKeepsTheLastFullReason(t *testing.T) {
	refusal := status.Error(codes.FailedPrecondition, "no")
	for want, answers := range map[string][]error{
		"<nil>":                             {status.Error(codes.Unavailable, "no leader"), client.NotYet("soon"), nil},
		refusal.Error():                     {client.NotYet("soon"), refusal},
		"timed out waiting for rain: later": {client.NotYet("soon"), client.NotYet("later")},
	} {
		synctest.Test(t, func(t *testing.T) {
			var shown []string
			ctx, cancel := context.WithTimeout(client.WithProgress(t.Context(), func(line string) { shown = append(shown, line) }), 5*time.Second)
			defer cancel()
			err := client.Await(ctx, "rain", func(ctx context.Context) (err error) {
				if len(answers) == 0 {
					<-ctx.Done() // The peer has frozen.
					return ctx.Err()
				}
				err, answers = answers[0], answers[1:]
				return err
			})
			if fmt.Sprint(err) != want || !slices.Contains(shown, "Waiting for rain: soon") || shown[len(shown)-1] != "" {
				t.Errorf("got %v after %q, want %s", err, shown, want)
			}
		})
	}
}
