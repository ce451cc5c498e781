package controller

import (
	"context"
	"slices"

	authorizationv1 "k8s.io/api/authorization/v1"

	"metropolis.local/metropolis/internal/identity"
	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/metropolis/internal/ports"
)

func (a *agent) passOnMetrics(ctx context.Context) {
	for name, port := range map[string]int{"apiserver": ports.APIServer, "controller-manager": managerPort, "scheduler": schedulerPort} {
		metrics.PassOn(ctx, metrics.Component{Name: name, URL: localURL(port) + "/metrics", Transport: a.http.Transport})
	}
}

// readsOwnMetrics reports whether a worker's agent asks for the metrics of its own kubelet. RBAC
// could only grant it those of all.
func readsOwnMetrics(review authorizationv1.SubjectAccessReviewSpec) bool {
	r := review.ResourceAttributes
	return r != nil && r.Verb == "get" && r.Group == "" && r.Resource == "nodes" && r.Subresource == "metrics" &&
		review.User == identity.WorkerAgentUserPrefix+r.Name && slices.Contains(review.Groups, identity.WorkerAgentsGroup)
}
