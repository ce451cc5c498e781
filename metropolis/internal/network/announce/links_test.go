package announce

import (
	"testing"
	"time"
)

func TestOnlyAReconnectedWorkerHesitates(t *testing.T) {
	var h hesitancy
	began := time.Now()
	for _, frame := range []struct {
		what   string
		at     time.Duration
		cutOff bool
		want   time.Duration
	}{
		{"all is well", 0, false, 0},
		{"its neighbours have died, and clients still ask", time.Second, true, 0},
		{"the first frame after a silence", time.Minute, true, hesitation},
		{"one soon after that", time.Minute + tick, true, hesitation - tick},
		{"it is still alone", time.Minute + hesitation, true, 0},
		{"a quiet link, with its neighbours back", time.Hour, false, 0},
	} {
		if got := h.delay(began.Add(frame.at), frame.cutOff); got != frame.want {
			t.Errorf("%s: the reply waits %v, want %v", frame.what, got, frame.want)
		}
	}
}
