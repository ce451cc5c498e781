package confine

import (
	"context"
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
)

// AuthorizeDeveloper is Authorize for someone who is an operator in these namespaces alone.
func (c *Confiner) AuthorizeDeveloper(ctx context.Context, namespaces []string, r *authorizationv1.ResourceAttributes) error {
	if err := within(namespaces, r); err != nil {
		return err
	}
	if err := c.Authorize(ctx, r); err != nil || r == nil || r.Namespace == "" || isPlainRead(r) || isEviction(r) {
		return err
	}
	s, err := c.await(ctx)
	if err != nil {
		return err
	}
	// An operator may read everywhere, and so may an open namespace's service accounts.
	for _, b := range s.bindingsOfAccounts(r.Namespace) {
		if !slices.Contains(namespaces, b.Namespace) && len(s.rulesOf(b.Namespace, b.RoleRef)) > 0 {
			return fmt.Errorf("namespace %s is closed to this developer, since the binding %s gives a service account in it rights elsewhere", r.Namespace, b.Name)
		}
	}
	return nil
}

func within(namespaces []string, r *authorizationv1.ResourceAttributes) error {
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
