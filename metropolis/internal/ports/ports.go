// Package ports lists the ports of a node. They are fixed, so that an IP address is all that anyone
// needs to know to reach it.
package ports

// These listen on every address, and authenticate their callers.
const (
	EtcdPeer   = 7834
	Curator    = 7835
	Management = 7837
	WireGuard  = 7838 // UDP
	Metrics    = 7840
	APIServer  = 6443
)

// These are the node's balancers, which only the node and its pods can reach.
const (
	CuratorProxy = 7836
	APIProxy     = 6445
)
