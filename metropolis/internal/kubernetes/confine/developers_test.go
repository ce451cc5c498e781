package confine

import (
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/request"
)

func TestADeveloperStaysWithin(t *testing.T) {
	// This is how the apiserver reads a request.
	reader := request.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")}
	for line, want := range map[string]bool{
		"GET /apis/apps/v1":                                           true,
		"GET /openapi/v3":                                             true,
		"GET /api/v1/namespaces/shop":                                 true,
		"POST /api/v1/namespaces/shop/pods/web/exec":                  true,
		"GET /api/v1/namespaces/till/secrets?watch=1":                 true,
		"POST /apis/authentication.k8s.io/v1/selfsubjectreviews":      true,
		"POST /apis/authorization.k8s.io/v1/selfsubjectaccessreviews": true,

		"POST /apis/authorization.k8s.io/v1/subjectaccessreviews": false,
		"GET /api/v1/namespaces/shopping/pods":                    false,
		"POST /api/v1/namespaces/default/pods/web/eviction":       false,
		"GET /api/v1/pods?fieldSelector=metadata.namespace=shop":  false,
		"GET /api/v1/namespaces":                                  false,
		"POST /api/v1/namespaces":                                 false,
		"DELETE /api/v1/namespaces/shop":                          false,
		"PUT /api/v1/namespaces/shop/finalize":                    false,
		"GET /api/v1/nodes":                                       false,
		"PATCH /api/v1/nodes/shop":                                false,
	} {
		method, path, _ := strings.Cut(line, " ")
		info, err := reader.NewRequestInfo(httptest.NewRequestWithContext(t.Context(), method, path, nil))
		if err != nil {
			t.Fatal(err)
		}
		var r *authorizationv1.ResourceAttributes
		if info.IsResourceRequest {
			r = &authorizationv1.ResourceAttributes{Verb: info.Verb, Group: info.APIGroup, Resource: info.Resource, Subresource: info.Subresource, Namespace: info.Namespace}
		}
		if err := within([]string{"shop", "till"}, r); (err == nil) != want {
			t.Errorf("%s: got %v", line, err)
		}
	}
}

func TestAnAccountThatReadsElsewhereClosesItsNamespaceToDevelopers(t *testing.T) {
	const views = " subjects: [{kind: ServiceAccount, namespace: shop, name: a}], roleRef: {kind: ClusterRole, name: view}"
	for object, cause := range map[string]string{
		rbacV1 + "RoleBinding shop/b" + views:    "",
		rbacV1 + "RoleBinding till/b" + views:    "",
		rbacV1 + "RoleBinding other/b" + views:   "rights elsewhere",
		rbacV1 + "ClusterRoleBinding /b" + views: "rights elsewhere",
		"v1 Pod shop/p spec: {hostPID: true}":    "has privileges",
	} {
		synctest.Test(t, func(t *testing.T) {
			w, _ := watch(t, object)
			for verb, want := range map[string]string{"list": "", "create": cause} {
				r := &authorizationv1.ResourceAttributes{Verb: verb, Resource: "pods", Namespace: "shop"}
				expect(t, verb+" with "+object, w.AuthorizeDeveloper(t.Context(), []string{"shop", "till"}, r), want)
			}
		})
	}
}
