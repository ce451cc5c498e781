package confine

import (
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"
)

// The ClusterRoles that users are bound to.
const (
	// ViewRole is Kubernetes' own, to which charts add their kinds.
	ViewRole = "view"
	// ViewerRole adds the kinds that belong to no namespace.
	ViewerRole = "metropolis:viewer"
	// OperatorRole is not Kubernetes' edit. Charts add kinds to that whose controllers make pods of any
	// sort, and Admit would not know them.
	OperatorRole = "metropolis:operator"
)

// Roles returns ViewerRole and OperatorRole.
func Roles() []runtime.ApplyConfiguration {
	return []runtime.ApplyConfiguration{
		clusterRole(ViewerRole, viewerRules()),
		clusterRole(OperatorRole, slices.Concat(harmlessRules(), judgedRules())),
	}
}

func viewerRules() []rbacv1.PolicyRule {
	read := []string{"get", "list", "watch"}
	return []rbacv1.PolicyRule{
		rule(read, "", "nodes", "persistentvolumes"),
		rule(read, "apiextensions.k8s.io", "customresourcedefinitions"),
		rule(read, "coordination.k8s.io", "leases"),
		rule(read, "metrics.k8s.io", "nodes", "pods"),
		rule(read, "networking.k8s.io", "ingressclasses"),
		rule(read, "node.k8s.io", "runtimeclasses"),
		rule(read, "scheduling.k8s.io", "priorityclasses"),
		rule(read, "storage.k8s.io", "storageclasses", "csidrivers", "csinodes", "csistoragecapacities", "volumeattachments"),
	}
}

// harmlessRules lead nowhere within an open namespace, whatever is written under them.
func harmlessRules() []rbacv1.PolicyRule {
	all := allVerbs()
	return []rbacv1.PolicyRule{
		rule(all, "", "configmaps", "secrets", "serviceaccounts", "serviceaccounts/token", "events",
			"pods/exec", "pods/attach", "pods/portforward", "pods/eviction", "pods/resize", "replicationcontrollers/scale"),
		rule([]string{"delete", "deletecollection"}, "", "pods"),
		rule(all, "apps", "deployments/scale", "replicasets/scale", "statefulsets/scale"),
		rule(all, "autoscaling", "horizontalpodautoscalers"),
		rule(all, "coordination.k8s.io", "leases"),
		rule(all, "events.k8s.io", "events"),
		rule(all, "networking.k8s.io", "ingresses", "networkpolicies"),
		rule(all, "policy", "poddisruptionbudgets"),
	}
}

// judgedRules are safe only for someone whose writes go through Admit.
func judgedRules() []rbacv1.PolicyRule {
	all := allVerbs()
	return []rbacv1.PolicyRule{
		rule(all, "", "pods", "pods/ephemeralcontainers", "replicationcontrollers", "services", "persistentvolumeclaims"),
		rule(all, "apps", "daemonsets", "deployments", "replicasets", "statefulsets"),
		rule(all, "batch", "cronjobs", "jobs"),
		rule([]string{"create", "delete"}, "", "namespaces"),
		rule([]string{"patch", "update"}, "", "nodes"),
	}
}

func allVerbs() []string {
	return []string{"get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"}
}

func rule(verbs []string, group string, resources ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: verbs, APIGroups: []string{group}, Resources: resources}
}

func clusterRole(name string, rules []rbacv1.PolicyRule) runtime.ApplyConfiguration {
	role := rbac.ClusterRole(name)
	for _, r := range rules {
		role.WithRules(rbac.PolicyRule().WithVerbs(r.Verbs...).WithAPIGroups(r.APIGroups...).WithResources(r.Resources...))
	}
	return role
}
