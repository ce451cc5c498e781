package controller

import (
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"

	"metropolis.local/metropolis/internal/identity"
)

func TestWorkersReadOnlyTheirOwnMetrics(t *testing.T) {
	const agents = identity.WorkerAgentsGroup
	for _, c := range []struct {
		group, verb, subresource, node string
		want                           bool
	}{
		{agents, "get", "metrics", "own", true},
		{agents, "get", "metrics", "other", false},
		{agents, "get", "metrics", "", false},
		{agents, "get", "proxy", "own", false},
		{agents, "create", "metrics", "own", false},
		{"system:nodes", "get", "metrics", "own", false},
	} {
		got := readsOwnMetrics(authorizationv1.SubjectAccessReviewSpec{
			User:               identity.WorkerAgentUserPrefix + "own",
			Groups:             []string{c.group},
			ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: c.verb, Resource: "nodes", Subresource: c.subresource, Name: c.node},
		})
		if got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
