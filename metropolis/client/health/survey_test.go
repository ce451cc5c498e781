package health

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestNodesThatAreAllOffAreSurveyedInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		began := time.Now()
		inParallel(make([]*Node, 5000), func(*Node) {
			calls.Add(1)
			time.Sleep(5 * time.Second) // as long as it takes to give up a dial
		})
		if took := time.Since(began); calls.Load() != 5000 || took > 2*time.Minute {
			t.Errorf("%d calls took %s", calls.Load(), took)
		}
	})
}
