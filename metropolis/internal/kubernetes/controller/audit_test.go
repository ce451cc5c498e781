package controller

import (
	"encoding/json"
	"testing"

	auditinternal "k8s.io/apiserver/pkg/apis/audit"
	"k8s.io/apiserver/pkg/audit/policy"
	"k8s.io/apiserver/pkg/authentication/user"
	authz "k8s.io/apiserver/pkg/authorization/authorizer"
)

func TestAuditPolicyRecordsChangesAndNoContent(t *testing.T) {
	data, err := json.Marshal(auditPolicy())
	if err != nil {
		t.Fatal(err)
	}
	loaded, err := policy.LoadPolicyFromBytes(data)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		group, verb, resource, subresource string
		want                               auditinternal.Level
	}{
		{"metropolis:admins", "create", "secrets", "", auditinternal.LevelMetadata},
		{"metropolis:admins", "get", "pods", "exec", auditinternal.LevelMetadata},
		{"metropolis:admins", "patch", "pods", "status", auditinternal.LevelMetadata},
		{"metropolis:admins", "delete", "events", "", auditinternal.LevelMetadata},
		{"metropolis:admins", "list", "pods", "", auditinternal.LevelNone},
		{"system:nodes", "patch", "pods", "status", auditinternal.LevelNone},
	} {
		got := policy.NewPolicyRuleEvaluator(loaded).EvaluatePolicyRule(authz.AttributesRecord{
			User: &user.DefaultInfo{Groups: []string{c.group}}, Verb: c.verb, ResourceRequest: true, Resource: c.resource, Subresource: c.subresource,
		})
		if got.Level != c.want {
			t.Errorf("%+v: got %s", c, got.Level)
		}
	}
}
