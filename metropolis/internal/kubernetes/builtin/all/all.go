// Package all lists the built-ins.
package all

import (
	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/kubernetes/builtin/dns"
	"metropolis.local/metropolis/internal/kubernetes/builtin/loadbalancer"
	"metropolis.local/metropolis/internal/kubernetes/builtin/metrics"
	"metropolis.local/metropolis/internal/kubernetes/builtin/netpolicy"
	"metropolis.local/metropolis/internal/kubernetes/builtin/volumes"
)

// Builtins returns them in the order in which they start.
func Builtins() []builtin.Builtin {
	return []builtin.Builtin{dns.Builtin(), loadbalancer.Builtin(), metrics.Builtin(), netpolicy.Builtin(), volumes.Builtin()}
}
