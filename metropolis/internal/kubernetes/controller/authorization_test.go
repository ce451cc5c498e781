package controller

import (
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/internal/trust/identity"
)

func TestWorkersWatchOnlyTheirOwnVolumes(t *testing.T) {
	const in, notIn = metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn
	for _, c := range []struct {
		verb, resource string
		operator       metav1.LabelSelectorOperator
		nodes          []string
		want           bool
	}{
		{"watch", "persistentvolumes", in, []string{"own"}, true},
		{"list", "persistentvolumes", in, []string{"own"}, true},
		{"list", "persistentvolumes", in, []string{"other"}, false},
		{"list", "persistentvolumes", in, []string{"own", "other"}, false},
		{"list", "persistentvolumes", notIn, []string{"own"}, false},
		{"deletecollection", "persistentvolumes", in, []string{"own"}, false},
		{"list", "secrets", in, []string{"own"}, false},
	} {
		got := watchesOwnVolumes(authorizationv1.SubjectAccessReviewSpec{
			Groups: []string{identity.WorkerAgentsGroup, identity.WorkerGroupPrefix + "own"},
			ResourceAttributes: &authorizationv1.ResourceAttributes{
				Verb: c.verb, Resource: c.resource,
				LabelSelector: &authorizationv1.LabelSelectorAttributes{Requirements: []metav1.LabelSelectorRequirement{
					{Key: identity.NodeIDLabel, Operator: c.operator, Values: c.nodes},
				}},
			},
		})
		if got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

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
