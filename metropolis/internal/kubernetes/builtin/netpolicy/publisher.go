package netpolicy

import (
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/pkg/supervisor"
)

// A Publisher keeps the digests while the cluster has a policy.
//
// Every controller runs one. Each write is decided from Pods that were listed
// after the digest was read, and is conditional on that version of the digest,
// so a controller whose watch lags undoes nothing.
type Publisher struct {
	Client    kubernetes.Interface
	Namespace string // where the digests go
}

// Run publishes until ctx ends.
func (p Publisher) Run(ctx context.Context) error {
	var group informercache.Group
	defer group.Close()
	policies, err := followPolicies(ctx, &group, p.Client)
	if err != nil {
		return err
	}
	var publishing *supervisor.Child
	return group.Reconcile(ctx, func() error {
		if len(policies()) > 0 {
			if publishing == nil {
				publishing = supervisor.Start(ctx, "digests", p.publish)
			}
			return nil
		}
		if publishing != nil {
			publishing.Stop()
			publishing = nil
		}
		// This controller's watch may be behind the one that wrote the digests.
		latest, err := p.Client.NetworkingV1().NetworkPolicies(metav1.NamespaceAll).List(ctx, metav1.ListOptions{Limit: 1})
		if err != nil || len(latest.Items) > 0 {
			return err
		}
		return p.Withdraw(ctx)
	})
}

// Withdraw deletes the digests.
func (p Publisher) Withdraw(ctx context.Context) error {
	configMaps := p.Client.CoreV1().ConfigMaps(p.Namespace)
	digests, err := configMaps.List(ctx, metav1.ListOptions{LabelSelector: digestLabel})
	if err != nil {
		return fmt.Errorf("listing the digests: %w", err)
	}
	for _, digest := range digests.Items {
		if err := configMaps.Delete(ctx, digest.Name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
			return fmt.Errorf("deleting the ConfigMap %s: %w", digest.Name, err)
		}
	}
	return nil
}

func (p Publisher) publish(ctx context.Context) error {
	var group informercache.Group
	defer group.Close()
	pods, err := informercache.Follow(ctx, &group, coreinformers.NewPodInformer(p.Client, metav1.NamespaceAll, 0, nil), trimPod)
	if err != nil {
		return err
	}
	digests, err := followDigests(ctx, &group, p.Client, p.Namespace)
	if err != nil {
		return err
	}
	return group.Reconcile(ctx, func() error {
		var errs []error
		wanted := describeAll(pods())
		for _, digest := range digests() {
			if digest.Data[digestKey] != encodeDigest(wanted[digest.Name]) {
				errs = append(errs, p.rewrite(ctx, digest))
			}
			delete(wanted, digest.Name)
		}
		for name := range wanted {
			errs = append(errs, p.rewrite(ctx, &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{digestLabel: ""}},
			}))
		}
		return errors.Join(errs...)
	})
}

// rewrite replaces one version of a digest, or creates one that has none.
func (p Publisher) rewrite(ctx context.Context, digest *corev1.ConfigMap) error {
	node := strings.TrimPrefix(digest.Name, digestPrefix)
	list, err := p.Client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String(),
	})
	if err != nil {
		return fmt.Errorf("listing the pods of %s: %w", node, err)
	}
	var latest []*corev1.Pod
	for i := range list.Items {
		latest = append(latest, &list.Items[i])
	}
	pods := describeAll(latest)[digest.Name]
	digest = digest.DeepCopy()
	digest.Data = map[string]string{digestKey: encodeDigest(pods)}

	configMaps := p.Client.CoreV1().ConfigMaps(p.Namespace)
	switch {
	case len(pods) == 0:
		err = configMaps.Delete(ctx, digest.Name, *metav1.NewRVDeletionPrecondition(digest.ResourceVersion))
	case digest.ResourceVersion == "":
		// The namespace's return is no change to the caches, so only a failure brings another try.
		if _, err = configMaps.Create(ctx, digest, metav1.CreateOptions{}); apierrors.IsNotFound(err) {
			return fmt.Errorf("writing the ConfigMap %s: %w", digest.Name, err)
		}
	default:
		_, err = configMaps.Update(ctx, digest, metav1.UpdateOptions{})
	}
	if !informercache.WrittenOrOvertaken(err) {
		return fmt.Errorf("writing the ConfigMap %s: %w", digest.Name, err)
	}
	return nil
}
