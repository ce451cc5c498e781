package confine

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/component-helpers/auth/rbac/validation"
)

// binding reads a ClusterRoleBinding as a RoleBinding that has no namespace.
func binding(object any) *rbacv1.RoleBinding {
	if b, ok := object.(*rbacv1.ClusterRoleBinding); ok {
		return &rbacv1.RoleBinding{ObjectMeta: b.ObjectMeta, Subjects: b.Subjects, RoleRef: b.RoleRef}
	}
	return object.(*rbacv1.RoleBinding)
}

// boundNamespaces returns the namespaces whose service accounts a binding names, in any of the ways
// that it can.
func boundNamespaces(object any) (namespaces []string) {
	b := binding(object)
	for _, subject := range b.Subjects {
		switch subject.Kind {
		case rbacv1.ServiceAccountKind:
			namespaces = append(namespaces, cmp.Or(subject.Namespace, b.Namespace))
		case rbacv1.UserKind:
			if namespace, _, err := serviceaccount.SplitUsername(subject.Name); err == nil {
				namespaces = append(namespaces, namespace)
			}
		case rbacv1.GroupKind:
			if namespace, ok := strings.CutPrefix(subject.Name, serviceaccount.ServiceAccountGroupPrefix); ok {
				namespaces = append(namespaces, namespace)
			}
			// Kubernetes itself lets all service accounts read some public keys.
			if subject.Name == serviceaccount.AllServiceAccountsGroup && b.Labels["kubernetes.io/bootstrapping"] != "rbac-defaults" {
				namespaces = append(namespaces, noNamespace)
			}
		}
	}
	return namespaces
}

func (s *survey) bindingsOfAccounts(namespace string) (bindings []*rbacv1.RoleBinding) {
	for _, object := range slices.Concat(
		indexed(s.roleBindings, namespace), indexed(s.roleBindings, noNamespace),
		indexed(s.clusterRoleBindings, namespace), indexed(s.clusterRoleBindings, noNamespace),
	) {
		bindings = append(bindings, binding(object))
	}
	return bindings
}

// strongAccounts describes each binding that lets a service account of a namespace do what an
// operator may not. That includes making a pod, since its writes do not go through Admit.
func (s *survey) strongAccounts(namespace string) (reasons []string) {
	anywhere := slices.Concat(viewerRules(), s.rulesOf("", rbacv1.RoleRef{Kind: "ClusterRole", Name: ViewRole}))
	for _, b := range s.bindingsOfAccounts(namespace) {
		allowed := anywhere
		if b.Namespace == namespace {
			allowed = slices.Concat(anywhere, harmlessRules())
		}
		if covered, _ := validation.Covers(allowed, s.rulesOf(b.Namespace, b.RoleRef)); !covered {
			reasons = append(reasons, fmt.Sprintf("the binding %s gives a service account in it the %s %s", b.Name, b.RoleRef.Kind, b.RoleRef.Name))
		}
	}
	return reasons
}

func (s *survey) rulesOf(namespace string, ref rbacv1.RoleRef) []rbacv1.PolicyRule {
	if ref.Kind == "Role" {
		if role, found, _ := s.roles.GetByKey(namespace + "/" + ref.Name); found {
			return role.(*rbacv1.Role).Rules
		}
	} else if role, found, _ := s.clusterRoles.GetByKey(ref.Name); found {
		return role.(*rbacv1.ClusterRole).Rules
	}
	return nil
}
