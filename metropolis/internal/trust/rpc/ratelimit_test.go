package rpc

import (
	"net"
	"testing"
	"testing/synctest"
	"time"
)

// allowed makes calls from one source, each from a new port, and counts those that pass.
func allowed(l *rateLimit, source, calls int) (passed int) {
	for port := range calls {
		if l.allow(&net.TCPAddr{IP: net.IPv4(10, 0, byte(source>>8), byte(source)), Port: port}) {
			passed++
		}
	}
	return passed
}

func TestOneSourceCannotStarveAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newRateLimit()
		if noisy, quiet := allowed(l, 1, 2*totalBurst), allowed(l, 2, 1); noisy != sourceBurst || quiet != 1 {
			t.Errorf("%d calls of the noisy source passed, and %d of the quiet one", noisy, quiet)
		}
		time.Sleep(time.Second)
		if got := allowed(l, 1, totalBurst); got != sourceRate {
			t.Errorf("%d calls passed a second later", got)
		}
	})
}

func TestManySourcesAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, passed := newRateLimit(), 0
		for source := range 2*maxSources + 1 {
			passed += allowed(l, source, 1)
		}
		if passed != totalBurst || len(l.sources) > maxSources {
			t.Errorf("%d calls passed, and %d sources are remembered", passed, len(l.sources))
		}
	})
}
