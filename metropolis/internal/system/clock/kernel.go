package clock

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// Step moves the kernel's clock by offset, which no namespace shields a host from.
func Step(offset time.Duration) error {
	// NsecToTimeval keeps the fraction positive, as the kernel requires.
	if _, err := unix.Adjtimex(&unix.Timex{Modes: unix.ADJ_SETOFFSET, Time: unix.NsecToTimeval(offset.Nanoseconds())}); err != nil {
		return fmt.Errorf("stepping the clock: %w", err)
	}
	return nil
}

// Slew has the kernel work off an offset. It also declares the clock synchronised, upon which the
// kernel keeps the hardware clock in line with it.
func Slew(offset time.Duration) error {
	for _, change := range []unix.Timex{
		{Modes: unix.ADJ_OFFSET_SINGLESHOT, Offset: offset.Microseconds()},
		{Modes: unix.ADJ_STATUS | unix.ADJ_MAXERROR, Maxerror: offset.Abs().Microseconds()},
	} {
		if _, err := unix.Adjtimex(&change); err != nil {
			return fmt.Errorf("slewing the clock: %w", err)
		}
	}
	return nil
}
