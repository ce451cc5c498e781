package machine

import (
	"testing"

	"github.com/mdlayher/genetlink"

	"metropolis.local/metropolis/internal/system/pid1"
)

func TestOnlyAMachineCanBeReset(t *testing.T) {
	var m Machine
	if err := m.GoDown(pid1.Reset); err == nil || m.Going.Get() != "" {
		t.Errorf("a reset gave %v, and the node is going to %q", err, m.Going.Get())
	}
}

func TestIsPowerButton(t *testing.T) {
	for class, want := range map[string]bool{"button/power\x00": true, "button/sleep\x00": false, "processor\x00": false, "": false} {
		if got := isPowerButton(genetlink.Message{Data: append([]byte{48, 0, 1, 0}, class...)}); got != want {
			t.Errorf("%q: got %t", class, got)
		}
	}
}

func TestNameFromDHCP(t *testing.T) {
	for hostname, want := range map[string]string{"Rack7.example.com": "rack7", "localhost.localdomain": "", "a b\nc": "", "": ""} {
		if got := nameFromDHCP(hostname); got != want {
			t.Errorf("%q: got %q, want %q", hostname, got, want)
		}
	}
}
