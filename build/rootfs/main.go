//go:build linux

// Rootfs assembles a node's root file system in a directory, from the project's
// programs and a few of the Debian host's. It holds no shell.
//
// The same inputs give the same bytes. Only files that changed are written, each
// by a rename, so the directory can be rebuilt beneath a running cluster.
package main

import (
	"flag"
	"fmt"
	"os"
)

func main() {
	programs := flag.String("programs", "out/programs", "`directory` that holds the compiled programs")
	out := flag.String("out", "out/lib/metropolis/rootfs", "`directory` to create or update")
	version := flag.String("version", "dev", "version to record in /etc/os-release")
	flag.Parse()

	root, err := nodeRoot(*programs, *version)
	if err == nil {
		err = root.writeTo(*out)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "rootfs:", err)
		os.Exit(1)
	}
}
