// Racenode stands in for cmd/metropolis in a root file system whose node has the race detector. It is
// init and the node process, and hands every other name to the ordinary program. So Kubernetes and
// etcd run at full speed, and their races are not reported as ours.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"metropolis.local/metropolis/node"
)

// build/race puts the ordinary program here.
const ordinary = "/usr/bin/metropolis-ordinary"

func main() {
	name := filepath.Base(os.Args[0])
	switch {
	case name != "metropolis" && name != "metropolis-node":
		become(ordinary, os.Environ())
	case name == "metropolis-node" && os.Getenv("GORACE") == "":
		// The detector reads its options before main. The tests look for its reports on the node's disk.
		become("/proc/self/exe", append(os.Environ(), "GORACE=atexit_sleep_ms=0 log_path=/var/race"))
	}
	node.PrepareProcess()
	os.Exit(node.Main(name))
}

func become(program string, environment []string) {
	fmt.Fprintln(os.Stderr, syscall.Exec(program, os.Args, environment))
	os.Exit(1)
}
