package cli

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
)

func TestATrialIsRepeatedOnlyIfItNeverBegan(t *testing.T) {
	silence, refusal := context.DeadlineExceeded, errors.New("refused")
	for name, c := range map[string]struct {
		tries, keeps []error // the answers, in order
		want         error
	}{
		"all is answered":         {[]error{nil}, []error{nil}, nil},
		"the answer is lost":      {[]error{silence}, []error{silence, nil}, nil},
		"the request is lost":     {[]error{silence, silence, nil}, []error{errNotOnTrial, errNotOnTrial, nil}, nil},
		"it is refused":           {[]error{refusal}, nil, refusal},
		"its repeat is refused":   {[]error{silence, refusal}, []error{errNotOnTrial}, refusal},
		"another one replaces it": {[]error{nil}, []error{errNotOnTrial}, errNotOnTrial},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				answer := func(left *[]error) func(context.Context) error {
					return func(context.Context) (err error) {
						if len(*left) == 0 {
							t.Fatal("there is one call too many")
						}
						err, *left = (*left)[0], (*left)[1:]
						return err
					}
				}
				if err := tryAndKeep(t.Context(), answer(&c.tries), answer(&c.keeps)); !errors.Is(err, c.want) || len(c.tries)+len(c.keeps) > 0 {
					t.Errorf("got %v, want %v; the answers %v and %v are left", err, c.want, c.tries, c.keeps)
				}
			})
		})
	}
}
