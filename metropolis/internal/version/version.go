// Package version tells which build of Metropolis is running.
package version

import (
	"strconv"
	"time"
)

// These are set by the linker.
var (
	version = "unversioned"
	built   = "0" // in Unix seconds
)

// String returns the version that the build was given, which is normally git's.
func String() string { return version }

// Built returns the time of the source's last commit, or the start of 1970 if that is unknown.
func Built() time.Time {
	seconds, _ := strconv.ParseInt(built, 10, 64) // zero on error
	return time.Unix(seconds, 0)
}
