//go:build linux

package main

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// systemd-boot sets this when it boots a slot on trial. The boot after that is of the old slot.
	bootCountVariable = "LoaderBootCountPath-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
	// trialPatience is how long a kernel on trial may look for its disk.
	trialPatience = 5 * time.Minute
)

// fallBackAfter reboots after a while if this boot is a trial, unless init has taken over by then.
func fallBackAfter(patience time.Duration) {
	if _, err := os.Stat(efivars + "/" + bootCountVariable); err != nil {
		return
	}
	time.AfterFunc(patience, func() {
		say("falling back to the other slot")
		say("the kernel refused to reboot: %v", unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART))
	})
}
