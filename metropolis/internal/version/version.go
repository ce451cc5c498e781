// Package version tells which build of Metropolis is running.
package version

// version is set by the linker.
var version = "unversioned"

// String returns the version that the build was given, which is normally git's.
func String() string { return version }
