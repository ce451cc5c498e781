// Package storage owns how a node uses its disk.
//
// A file is durable or derived. A durable file holds one protobuf message, is written atomically
// and synced, and carries a format version and a checksum. A derived file lives on tmpfs, and is
// made again at each boot.
package storage

const (
	// StateDir holds the node's identity and etcd, apart from workloads.
	StateDir = "/state"
	// RunDir holds derived files.
	RunDir = "/run/metropolis"
	// MissingVolumesFile is where a worker lists them for the node's vitals, as a metropolis.v1.Vitals.
	MissingVolumesFile = RunDir + "/worker/missing-volumes"
	// ParametersFile is where whoever installs a node leaves its parameters.
	ParametersFile = StateDir + "/parameters"
	// IdentityFile holds the node's key, and its certificate once it has enrolled.
	IdentityFile = StateDir + "/identity"
)
