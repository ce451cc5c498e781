package confine

import (
	"context"
	"fmt"
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-helpers/storage/volume"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
)

const (
	// closedLabel closes a namespace, whatever its value.
	closedLabel = "metropolis.local/admins-only"
	// byNamespace indexes objects by the namespaces that they may close.
	byNamespace = "closes"
	// noNamespace is the key of what concerns every namespace, or one that is yet to be chosen.
	noNamespace = ""
)

// A survey caches whatever can make a namespace stronger than an operator. Its indexes hold only
// those objects, so a judgement costs the same however many others there are.
type survey struct {
	standard standard
	// causes holds, by the phrase that describes them, objects each of which closes a namespace.
	causes map[string]cache.Indexer

	volumes, classes                  cache.Indexer
	roles, clusterRoles               cache.Indexer
	roleBindings, clusterRoleBindings cache.Indexer
}

func newSurvey(ctx context.Context, caches *informercache.Group, client kubernetes.Interface) (*survey, error) {
	standard, err := newStandard()
	if err != nil {
		return nil, err
	}
	follow := func(informer cache.SharedIndexInformer, trim func(metav1.Object), closes func(any) []string) cache.Indexer {
		if err == nil && closes != nil {
			err = informer.AddIndexers(cache.Indexers{byNamespace: func(object any) ([]string, error) { return closes(object), nil }})
		}
		if err == nil {
			_, err = informercache.Follow(ctx, caches, informer, trim)
		}
		return informer.GetIndexer()
	}
	workloads := func(informer cache.SharedIndexInformer) cache.Indexer {
		return follow(informer, standard.trim, func(object any) []string {
			return only(standard.breach(object.(runtime.Object)) != "", object.(metav1.Object).GetNamespace())
		})
	}
	f := informers.NewSharedInformerFactory(client, 0)
	core, apps, batch, rbac, hooks := f.Core().V1(), f.Apps().V1(), f.Batch().V1(), f.Rbac().V1(), f.Admissionregistration().V1()
	s := &survey{
		standard:            standard,
		volumes:             follow(core.PersistentVolumes().Informer(), nil, claimantOfHostVolume),
		classes:             follow(f.Storage().V1().StorageClasses().Informer(), nil, nil),
		roles:               follow(rbac.Roles().Informer(), nil, nil),
		clusterRoles:        follow(rbac.ClusterRoles().Informer(), nil, nil),
		roleBindings:        follow(rbac.RoleBindings().Informer(), nil, boundNamespaces),
		clusterRoleBindings: follow(rbac.ClusterRoleBindings().Informer(), nil, boundNamespaces),
	}
	const reaches = " %s has privileges on its node"
	s.causes = map[string]cache.Indexer{
		"%s has the label " + closedLabel:             follow(core.Namespaces().Informer(), nil, labelled),
		"it serves the mutating webhook %s":           follow(hooks.MutatingWebhookConfigurations().Informer(), nil, webhookNamespaces),
		"it serves the validating webhook %s":         follow(hooks.ValidatingWebhookConfigurations().Informer(), nil, webhookNamespaces),
		"its PersistentVolume %s is a path on a node": s.volumes,

		"its Pod" + reaches:                   workloads(core.Pods().Informer()),
		"its ReplicationController" + reaches: workloads(core.ReplicationControllers().Informer()),
		"its DaemonSet" + reaches:             workloads(apps.DaemonSets().Informer()),
		"its Deployment" + reaches:            workloads(apps.Deployments().Informer()),
		"its ReplicaSet" + reaches:            workloads(apps.ReplicaSets().Informer()),
		"its StatefulSet" + reaches:           workloads(apps.StatefulSets().Informer()),
		"its CronJob" + reaches:               workloads(batch.CronJobs().Informer()),
		"its Job" + reaches:                   workloads(batch.Jobs().Informer()),
	}
	return s, err
}

// whyClosed is empty for a namespace that is open to operators. It need not exist.
func (s *survey) whyClosed(namespace string) string {
	if strings.HasPrefix(namespace, "kube-") || strings.HasPrefix(namespace, "metropolis-") {
		return "it is the system's"
	}
	reasons := s.strongAccounts(namespace)
	for phrase, objects := range s.causes {
		for _, object := range indexed(objects, namespace) {
			reasons = append(reasons, fmt.Sprintf(phrase, object.(metav1.Object).GetName()))
		}
	}
	if len(reasons) == 0 {
		return ""
	}
	return slices.Min(reasons)
}

func indexed(objects cache.Indexer, namespace string) []any {
	found, _ := objects.ByIndex(byNamespace, namespace) // It fails only for an index that does not exist.
	return found
}

func only(holds bool, namespace string) []string {
	if holds {
		return []string{namespace}
	}
	return nil
}

func labelled(object any) []string {
	namespace := object.(*corev1.Namespace)
	return only(metav1.HasLabel(namespace.ObjectMeta, closedLabel), namespace.Name)
}

// claimantOfHostVolume passes over what a provisioner made: its path was not an admin's choice.
func claimantOfHostVolume(object any) []string {
	v := object.(*corev1.PersistentVolume)
	onHost := (v.Spec.HostPath != nil || v.Spec.Local != nil) && !metav1.HasAnnotation(v.ObjectMeta, volume.AnnDynamicallyProvisioned)
	if v.Spec.ClaimRef == nil {
		return only(onHost, noNamespace)
	}
	return only(onHost, v.Spec.ClaimRef.Namespace)
}

// webhookNamespaces returns where a configuration's webhooks run. They see and change admins' writes.
func webhookNamespaces(object any) (namespaces []string) {
	add := func(config admissionv1.WebhookClientConfig) {
		if config.Service != nil {
			namespaces = append(namespaces, config.Service.Namespace)
		}
	}
	switch configuration := object.(type) {
	case *admissionv1.MutatingWebhookConfiguration:
		for _, webhook := range configuration.Webhooks {
			add(webhook.ClientConfig)
		}
	case *admissionv1.ValidatingWebhookConfiguration:
		for _, webhook := range configuration.Webhooks {
			add(webhook.ClientConfig)
		}
	}
	return namespaces
}
