package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/component-helpers/storage/ephemeral"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func deleteVolumes(ctx context.Context, s *session, names []string) error {
	volumes, err := s.volumes(ctx, nil)
	if err != nil {
		return err
	}
	var doomed []*volume
	var described []string
	for _, name := range names {
		v, err := findVolume(volumes, name)
		if err == nil && v != nil {
			err = s.checkUnused(ctx, v)
			doomed, described = append(doomed, v), append(described, v.describe()+" on "+v.nodeName())
		} else if err == nil {
			s.env.warnf("there is no volume %s; see `metroctl volume list`", name)
		}
		if err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
	}
	if len(doomed) == 0 {
		return nil
	}
	if err := s.env.confirm(ctx, "This erases for good the data of "+strings.Join(described, ", ")+". A claim that is still bound is deleted too."); err != nil {
		return err
	}

	ctx, cancel := s.env.limit(ctx, changeTimeout)
	defer cancel()
	for _, v := range doomed {
		if err := s.deleteVolume(ctx, v); err != nil {
			return fmt.Errorf("%s: %w", v.name, err)
		}
		if err := s.env.done("%s is deleted", v.name); err != nil {
			return err
		}
	}
	return nil
}

// checkUnused names a pod for which Kubernetes would keep the volume's claim.
func (s *session) checkUnused(ctx context.Context, v *volume) error {
	if v.pv == nil || v.pv.Status.Phase != corev1.VolumeBound {
		return nil
	}
	ctx, cancel := s.env.limit(ctx, queryTimeout)
	defer cancel()
	claim := v.pv.Spec.ClaimRef
	var pods *corev1.PodList
	err := s.awaitKubernetes(ctx, "the pods", func(ctx context.Context, kube kubernetes.Interface) (err error) {
		pods, err = kube.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName!="})
		return err
	})
	if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		if slices.ContainsFunc(pod.Spec.Volumes, func(used corev1.Volume) bool {
			return used.PersistentVolumeClaim != nil && used.PersistentVolumeClaim.ClaimName == claim.Name ||
				used.Ephemeral != nil && ephemeral.VolumeClaimName(&pod, &used) == claim.Name
		}) {
			return fmt.Errorf("the pod %s/%s uses %s: delete that first", pod.Namespace, pod.Name, v.name)
		}
	}
	return nil
}

// deleteVolume erases the file last. Whenever it is interrupted, what is left shows in `volume list`.
func (s *session) deleteVolume(ctx context.Context, v *volume) error {
	if v.pv != nil {
		if err := s.awaitKubernetes(ctx, "its PersistentVolume to go", func(ctx context.Context, kube kubernetes.Interface) error {
			return removeObjects(ctx, kube, v.pv)
		}); err != nil {
			return err
		}
	}
	if v.holder == nil {
		return nil
	}
	return client.Await(ctx, v.holder.name+" to erase it", func(ctx context.Context) error {
		return s.api.Ask(ctx, client.Locate(v.holder.node)[0], attemptTimeout, func(ctx context.Context, node *client.Node) error {
			_, err := node.EraseVolume(ctx, &pb.EraseVolumeRequest{Name: v.name})
			return err
		})
	})
}

// removeObjects returns nil once a PersistentVolume has gone. It leaves alone a newer claim of the same name.
func removeObjects(ctx context.Context, kube kubernetes.Interface, pv *corev1.PersistentVolume) error {
	// Under Delete it would wait for a worker, and the node may be none.
	const retain = `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`
	_, err := kube.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, []byte(retain), metav1.PatchOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	if claim := pv.Spec.ClaimRef; err == nil && claim != nil && claim.UID != "" {
		err = kube.CoreV1().PersistentVolumeClaims(claim.Namespace).Delete(ctx, claim.Name, *metav1.NewPreconditionDeleteOptions(string(claim.UID)))
	}
	if err == nil || apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		err = kube.CoreV1().PersistentVolumes().Delete(ctx, pv.Name, metav1.DeleteOptions{})
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	return client.NotYet("Kubernetes keeps it for as long as a pod uses its claim")
}
