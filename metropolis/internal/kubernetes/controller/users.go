package controller

import (
	"context"
	"slices"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/kubernetes/confine"
	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// userObjects gives viewers and operators their rights.
func userObjects() []runtime.ApplyConfiguration {
	bindBoth := func(name, role string) runtime.ApplyConfiguration {
		return rbac.ClusterRoleBinding(name).
			WithSubjects(subject(rbacv1.GroupKind, identity.ViewersGroup), subject(rbacv1.GroupKind, identity.OperatorsGroup)).
			WithRoleRef(roleRef("ClusterRole", role))
	}
	return append(confine.Roles(),
		bindBoth(identity.ViewersGroup, confine.ViewerRole),
		bindBoth(identity.ViewersGroup+":namespaced", confine.ViewRole),
		bind(rbacv1.GroupKind, identity.OperatorsGroup, confine.OperatorRole),
	)
}

// checkUser says why a request is denied for the sake of the user who made it, if a user did.
func (a *authorizer) checkUser(ctx context.Context, review authorizationv1.SubjectAccessReviewSpec) error {
	user, err := a.users.Get().InKubernetes(review.Groups)
	if err != nil || !slices.Contains(review.Groups, identity.OperatorsGroup) {
		return err
	}
	if user.GetRole() == pb.UserRole_USER_ROLE_DEVELOPER {
		return a.confiner.AuthorizeDeveloper(ctx, user.GetNamespaces(), review.ResourceAttributes)
	}
	return a.confiner.Authorize(ctx, review.ResourceAttributes)
}

// confineOperators runs the confiner only while there is an operator or a developer, since it caches every pod.
func (a *authorizer) confineOperators(agent *agent) supervisor.Service {
	anyOperator := func(users access.Users) (struct{}, bool) {
		for _, user := range users {
			if group, _ := identity.UserGroups(user); group == identity.OperatorsGroup {
				return struct{}{}, true
			}
		}
		return struct{}{}, false
	}
	return supervisor.While(a.users, anyOperator, func(ctx context.Context, _ struct{}) error { return a.confiner.Run(ctx, agent.typed) })
}
