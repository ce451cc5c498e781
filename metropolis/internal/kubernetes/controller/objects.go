package controller

import (
	"context"
	"fmt"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	core "k8s.io/client-go/applyconfigurations/core/v1"
	flowcontrol "k8s.io/client-go/applyconfigurations/flowcontrol/v1"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/kubernetes/builtin/all"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

// repairInterval bounds how long deleting a binding can lock the owner out.
const repairInterval = 30 * time.Second

// objectsOf lists the objects that every cluster has, in the order they are applied.
func objectsOf(leases bool) []runtime.ApplyConfiguration {
	var builtins []runtime.ApplyConfiguration
	for _, b := range all.Builtins() {
		builtins = append(builtins, b.Objects...)
	}
	return append([]runtime.ApplyConfiguration{
		bind(rbacv1.GroupKind, identity.AdminsGroup, "cluster-admin"),
		bind(rbacv1.UserKind, identity.APIServerUser, "system:kubelet-api-admin"),

		// A busy apiserver must not cost its node the floating address.
		flowcontrol.FlowSchema("metropolis-leader-election").WithSpec(flowcontrol.FlowSchemaSpec().
			WithMatchingPrecedence(150).
			WithPriorityLevelConfiguration(flowcontrol.PriorityLevelConfigurationReference().WithName("exempt")).
			WithRules(flowcontrol.PolicyRulesWithSubjects().
				WithSubjects(flowcontrol.Subject().WithKind(flowcontrolv1.SubjectKindGroup).
					WithGroup(flowcontrol.GroupSubject().WithName(identity.ControllerAgentsGroup))).
				WithResourceRules(flowcontrol.ResourcePolicyRule().WithVerbs("get", "create", "update").
					WithAPIGroups("coordination.k8s.io").WithResources("leases").WithNamespaces(metav1.NamespaceSystem)))),

		// Nor must it keep a worker from learning the policies of the pods that its kubelet hears of.
		flowcontrol.FlowSchema("metropolis-worker-agents").WithSpec(flowcontrol.FlowSchemaSpec().
			WithMatchingPrecedence(510).
			WithPriorityLevelConfiguration(flowcontrol.PriorityLevelConfigurationReference().WithName("system")).
			WithDistinguisherMethod(flowcontrol.FlowDistinguisherMethod().WithType(flowcontrolv1.FlowDistinguisherMethodByUserType)).
			WithRules(flowcontrol.PolicyRulesWithSubjects().
				WithSubjects(flowcontrol.Subject().WithKind(flowcontrolv1.SubjectKindGroup).
					WithGroup(flowcontrol.GroupSubject().WithName(identity.WorkerAgentsGroup))).
				WithResourceRules(flowcontrol.ResourcePolicyRule().WithVerbs("*").
					WithAPIGroups("*").WithResources("*").WithNamespaces("*").WithClusterScope(true)))),
	}, slices.Concat(userObjects(), workerObjects(leases), builtins)...)
}

// workerObjects gives workers what the built-ins ask for, and lets them read what the controllers publish.
// With leases they may also contend for load balancers' addresses, as those of release 23814d7 do.
func workerObjects(leases bool) []runtime.ApplyConfiguration {
	const name, namespace = "metropolis:worker-agent", identity.NetworkNamespace
	role := rbac.Role(name, namespace).WithRules(builtin.Read("", "configmaps"))
	if leases {
		role.WithRules(builtin.Read("coordination.k8s.io", "leases").WithVerbs("create", "update"))
	}
	everywhere := rbac.ClusterRole(name).WithRules(builtin.Read("discovery.k8s.io", "endpointslices")) // A worker that goes down reads these.
	for _, b := range all.Builtins() {
		everywhere.WithRules(b.WorkerRules...)
	}
	return []runtime.ApplyConfiguration{
		everywhere,
		bind(rbacv1.GroupKind, identity.WorkerAgentsGroup, name),
		core.Namespace(namespace),
		role,
		rbac.RoleBinding(name, namespace).WithSubjects(subject(rbacv1.GroupKind, identity.WorkerAgentsGroup)).WithRoleRef(roleRef("Role", name)),
	}
}

// bind gives a user or group a ClusterRole, in a binding named after the former.
func bind(kind, name, role string) runtime.ApplyConfiguration {
	return rbac.ClusterRoleBinding(name).WithSubjects(subject(kind, name)).WithRoleRef(roleRef("ClusterRole", role))
}

func subject(kind, name string) *rbac.SubjectApplyConfiguration {
	return rbac.Subject().WithAPIGroup(rbacv1.GroupName).WithKind(kind).WithName(name)
}

func roleRef(kind, name string) *rbac.RoleRefApplyConfiguration {
	return rbac.RoleRef().WithAPIGroup(rbacv1.GroupName).WithKind(kind).WithName(name)
}

// keepObjects is healthy once all the objects exist, and repairs them from then on.
func (a *agent) keepObjects(ctx context.Context, roster *event.Value[nodesByID]) error {
	var versions []string
	for leases := false; ; {
		changed := roster.Get().needLeases() != leases || versions == nil
		leases = roster.Get().needLeases()
		objects := objectsOf(leases)
		if changed {
			versions = make([]string, len(objects))
		}
		for i, object := range objects {
			var err error
			if versions[i], err = a.repair(ctx, object, versions[i]); err != nil {
				return err
			}
		}
		if changed && !leases {
			if err := a.deleteLeases(ctx); err != nil {
				return err
			}
		}
		supervisor.Healthy(ctx)
		pause, cancel := context.WithTimeout(ctx, repairInterval)
		_, _ = roster.Await(pause, func(m nodesByID) bool { return m.needLeases() != leases }) // Either end calls for a repair.
		if cancel(); ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

// deleteLeases removes those by which workers of release 23814d7 held addresses.
func (a *agent) deleteLeases(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	leases := a.dynamic.Resource(coordinationv1.SchemeGroupVersion.WithResource("leases")).Namespace(identity.NetworkNamespace)
	return leases.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{})
}

// repair applies an object and returns its resource version. Applying costs the apiserver far more
// than reading, so an object that is still at the version last applied is left alone.
func (a *agent) repair(ctx context.Context, configuration runtime.ApplyConfiguration, applied string) (string, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(configuration)
	if err != nil {
		return "", err
	}
	object := &unstructured.Unstructured{Object: content}
	resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	client := a.dynamic.Resource(resource).Namespace(object.GetNamespace())
	if applied != "" {
		if stored, err := client.Get(ctx, object.GetName(), metav1.GetOptions{}); err == nil && stored.GetResourceVersion() == applied {
			return applied, nil
		}
	}
	options := metav1.ApplyOptions{FieldManager: fieldManager, Force: true}
	stored, err := client.Apply(ctx, object.GetName(), object, options)
	// A binding's role cannot be changed, so one that names another is replaced.
	if cause, ok := apierrors.StatusCause(err, metav1.CauseTypeFieldValueInvalid); ok && cause.Field == "roleRef" {
		if err = client.Delete(ctx, object.GetName(), metav1.DeleteOptions{}); err == nil {
			stored, err = client.Apply(ctx, object.GetName(), object, options)
		}
	}
	if err != nil {
		return "", fmt.Errorf("applying %s %s: %w", object.GetKind(), object.GetName(), err)
	}
	return stored.GetResourceVersion(), nil
}
