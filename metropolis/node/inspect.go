package node

import (
	"os"

	"metropolis.local/metropolis/internal/consensus"
)

// EtcdInspector is the name of the program that a member runs on its data before etcd starts.
const EtcdInspector = consensus.Inspector

// InspectEtcd is that program. It returns its exit status.
func InspectEtcd() int { return consensus.Inspect(os.Args[1:]) }
