package controller

import (
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/internal/identity"
	"metropolis.local/metropolis/internal/kubernetes/volumes"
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
					{Key: volumes.NodeLabel, Operator: c.operator, Values: c.nodes},
				}},
			},
		})
		if got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
