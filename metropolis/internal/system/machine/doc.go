// Package machine owns what lies beneath a node's services: PID 1, the mounts,
// the links and the console.
//
//	launcher      makes the namespaces; mounts the root, /state and /var
//	or initramfs  on a machine: mounts the root, and leaves the disk to Init
//	└─ Init       PID 1: mounts the rest, reaps, keeps the console, gives up a trial
//	   └─ node    the node process: Machine.Run, Console and all other services
//
// Unless it is OnMetal, a node shares its kernel with a host. Then it changes
// only what its namespaces own, and has no device file for the host's disks.
// Init and RequireInit refuse to run outside a node, so a binary started by
// mistake harms nothing.
package machine
