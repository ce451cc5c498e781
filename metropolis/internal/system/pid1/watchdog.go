package pid1

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// watchdogTimeout, in seconds, is long enough for a slow machine under load.
const watchdogTimeout = 120

// watchdog has the hardware reset a machine whose kernel or init has hung.
type watchdog struct {
	mu      sync.Mutex // guards the rest
	device  *os.File
	stopped bool
}

// run feeds the watchdog for ever, from when the machine has one.
func (w *watchdog) run(say func(string, ...any)) {
	for ; ; time.Sleep(5 * time.Second) {
		if armed := w.feed(); armed {
			say("the hardware watchdog is armed")
		}
	}
}

func (w *watchdog) feed() (armed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopped {
		return false
	}
	if w.device == nil {
		device, err := os.OpenFile("/dev/watchdog", os.O_WRONLY, 0)
		if err != nil {
			return false
		}
		// One that refuses keeps its own timeout.
		_ = unix.IoctlSetPointerInt(int(device.Fd()), unix.WDIOC_SETTIMEOUT, watchdogTimeout)
		w.device, armed = device, true
	}
	_, _ = w.device.Write([]byte{0}) // if this keeps failing, the machine resets
	return armed
}

// stop ends the feeding. Unless it is disarmed, the watchdog then ends a reboot that hangs.
func (w *watchdog) stop(disarm bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopped = true
	if disarm && w.device != nil {
		_, _ = w.device.WriteString("V") // the kernel's word for "this close is meant"
		_ = w.device.Close()
	}
}
