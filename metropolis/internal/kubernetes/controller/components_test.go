package controller

import (
	"strings"
	"testing"
)

func TestOnlyAControllerThatIsAheadEmulates(t *testing.T) {
	for cluster, want := range map[string]string{"1.36": "--emulated-version=1.36", "1.37": "", "1.38": "", "1.30": "", "": ""} {
		if got := strings.Join(emulationArgs(cluster, "v1.37.2"), " "); got != want {
			t.Errorf("in a cluster on %q: got %q", cluster, got)
		}
	}
}
