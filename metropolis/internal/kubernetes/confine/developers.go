package confine

import (
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
)

// Within says why a developer, who is an operator in these namespaces alone, may not make a request.
func Within(namespaces []string, r *authorizationv1.ResourceAttributes) error {
	own := strings.Join(namespaces, ", ")
	switch {
	// Discovery has no attributes. Whoever is known may ask who they are, and what they may do.
	case r == nil, (r.Group == "authentication.k8s.io" || r.Group == "authorization.k8s.io") && strings.HasPrefix(r.Resource, "selfsubject"):
		return nil
	case r.Namespace == "":
		return fmt.Errorf("a developer has rights only within their namespaces: %s", own)
	case !slices.Contains(namespaces, r.Namespace):
		return fmt.Errorf("a developer has rights only within their namespaces: give --namespace as one of %s", own)
	// A request about a Namespace counts as one within it.
	case r.Group == "" && r.Resource == "namespaces" && !isPlainRead(r):
		return fmt.Errorf("a developer may not change or delete the namespace %s itself", r.Namespace)
	}
	return nil
}
