package controller

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiserverv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/trust/identity"
)

// authorize judges a caller by its groups. Kubernetes checks no revocation list,
// so this is what ends a certificate when its node loses a role or is deleted.
// A caller that is neither denied nor allowed goes on to Node and RBAC.
func (m nodesByID) authorize(groups []string) authorizationv1.SubjectAccessReviewStatus {
	controller := false
	for _, group := range groups {
		if id, ok := strings.CutPrefix(group, identity.WorkerGroupPrefix); ok && m[id].GetRoles().GetKubernetesWorker() == nil {
			return deny("node %s is not a KubernetesWorker of this cluster", id)
		}
		if id, ok := strings.CutPrefix(group, identity.ControllerGroupPrefix); ok {
			// A controller has lost its role by the time it releases its leases.
			// While it is a member of etcd, a denial would protect nothing.
			if roles := m[id].GetRoles(); roles.GetKubernetesController() == nil && roles.GetConsensusMember() == nil {
				return deny("node %s is not a KubernetesController of this cluster", id)
			}
			controller = true
		}
	}
	// The agent writes the RBAC objects, so it cannot depend on them.
	return authorizationv1.SubjectAccessReviewStatus{Allowed: controller && slices.Contains(groups, identity.ControllerAgentsGroup)}
}

// watchesOwnVolumes reports whether a worker's agent asks for just the
// PersistentVolumes of its node. RBAC could only grant it all of them.
func watchesOwnVolumes(review authorizationv1.SubjectAccessReviewSpec) bool {
	r := review.ResourceAttributes
	if r == nil || r.Group != "" || r.Resource != "persistentvolumes" || r.Subresource != "" || r.LabelSelector == nil ||
		(r.Verb != "list" && r.Verb != "watch") || !slices.Contains(review.Groups, identity.WorkerAgentsGroup) {
		return false
	}
	return slices.ContainsFunc(r.LabelSelector.Requirements, func(only metav1.LabelSelectorRequirement) bool {
		return only.Key == identity.NodeIDLabel && only.Operator == metav1.LabelSelectorOpIn && len(only.Values) == 1 &&
			slices.Contains(review.Groups, identity.WorkerGroupPrefix+only.Values[0])
	})
}

// readsOwnMetrics reports whether a worker's agent asks for the metrics of its own kubelet. RBAC
// could only grant it those of all.
func readsOwnMetrics(review authorizationv1.SubjectAccessReviewSpec) bool {
	r := review.ResourceAttributes
	return r != nil && r.Verb == "get" && r.Group == "" && r.Resource == "nodes" && r.Subresource == "metrics" &&
		review.User == identity.WorkerAgentUserPrefix+r.Name && slices.Contains(review.Groups, identity.WorkerAgentsGroup)
}

func deny(format string, args ...any) authorizationv1.SubjectAccessReviewStatus {
	return authorizationv1.SubjectAccessReviewStatus{Denied: true, Reason: fmt.Sprintf(format, args...)}
}

// writeAuthorizationConfig writes the apiserver's chain: the authorizer, Node, RBAC.
func writeAuthorizationConfig(path, authorizerKubeconfig, nodeID string) error {
	webhook := &apiserverv1.WebhookConfiguration{
		ConnectionInfo: apiserverv1.WebhookConnectionInfo{
			Type:           apiserverv1.AuthorizationWebhookConnectionInfoTypeKubeConfigFile,
			KubeConfigFile: &authorizerKubeconfig,
		},
		// Pods never wait on it. Nor do the components beside this apiserver, which stop when it does.
		MatchConditions: []apiserverv1.WebhookMatchCondition{{Expression: fmt.Sprintf(
			"has(request.groups) && request.groups.exists(g, g.startsWith(%q) && g != %q || g.startsWith(%q) || g.startsWith(%q) || g == %q || g == %q)",
			identity.ControllerGroupPrefix, identity.ControllerGroupPrefix+nodeID, identity.WorkerGroupPrefix, identity.UserGroupPrefix,
			identity.OperatorsGroup, identity.ControllerAgentsGroup,
		)}},
		// An answer is a map lookup away, and a cache would delay changes of role.
		CacheAuthorizedRequests:   new(false),
		CacheUnauthorizedRequests: new(false),

		Timeout:       metav1.Duration{Duration: 10 * time.Second},
		FailurePolicy: apiserverv1.FailurePolicyDeny,

		SubjectAccessReviewVersion:               "v1",
		MatchConditionSubjectAccessReviewVersion: "v1",
	}
	data, err := json.Marshal(apiserverv1.AuthorizationConfiguration{
		TypeMeta: metav1.TypeMeta{APIVersion: apiserverv1.SchemeGroupVersion.String(), Kind: "AuthorizationConfiguration"},
		Authorizers: []apiserverv1.AuthorizerConfiguration{
			{Type: string(apiserverv1.TypeWebhook), Name: "metropolis", Webhook: webhook},
			{Type: "Node", Name: "node"},
			{Type: "RBAC", Name: "rbac"},
		},
	})
	if err != nil {
		return err
	}
	return storage.WriteDerived(path, data)
}
