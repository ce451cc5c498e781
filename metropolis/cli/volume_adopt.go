package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/kubernetes/localpv"
)

// An adoption is one run of `volume adopt`.
type adoption struct {
	*volume
	namespace, claimName string
	block                bool
}

func newVolumeAdoptCommand(env *environment) *cobra.Command {
	a := &adoption{}
	cmd := &cobra.Command{
		Use:   "adopt NAME [NAMESPACE/CLAIM]",
		Short: "Bind a volume that has no claim to one; by default, to the claim that it last had",
		Long: "It makes the PersistentVolume and the claim, whichever does not exist. A PersistentVolume that it makes has the\n" +
			"reclaim policy Retain.",
		Args: arguments(1, 2),
		RunE: env.withSession(changeTimeout, a.run),
	}
	cmd.Flags().BoolVar(&a.block, "block", false, "it is a raw device, for a file that does not remember its claim")
	return cmd
}

func (a *adoption) run(ctx context.Context, s *session, args []string) error {
	volumes, err := s.volumes(ctx, nil)
	if err == nil {
		a.volume, err = findVolume(volumes, args[0])
	}
	if err != nil {
		return err
	}
	if a.volume == nil || a.file == nil {
		return fmt.Errorf("no node has the data of a volume %s; see `metroctl volume list`", args[0])
	}
	claim := cmp.Or(argument(args, 1), a.claim())
	if a.namespace, a.claimName, _ = strings.Cut(claim, "/"); a.namespace == "" || a.claimName == "" {
		return fmt.Errorf("name a claim for %s, as NAMESPACE/CLAIM", a.name)
	}
	switch {
	case a.pv == nil:
	case localpv.Doomed(a.pv) || a.pv.DeletionTimestamp != nil:
		return fmt.Errorf("%s is being deleted", a.name)
	case a.pv.Status.Phase == corev1.VolumeBound && a.claim() != claim:
		return fmt.Errorf("%s is bound to the claim %s", a.name, a.claim())
	}
	if err := s.awaitKubernetes(ctx, "the claim to be bound", a.step); err != nil {
		return err
	}
	return s.env.done("%s is bound to %s", a.name, claim)
}

// step returns nil once the claim is bound to the volume. It refuses as Kubernetes would, which ends the wait.
func (a *adoption) step(ctx context.Context, kube kubernetes.Interface) error {
	volumes, claims := kube.CoreV1().PersistentVolumes(), kube.CoreV1().PersistentVolumeClaims(a.namespace)
	pv, err := volumes.Get(ctx, a.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		pv, err = a.newVolume(), nil
	}
	if err != nil {
		return err
	}
	claim, err := claims.Get(ctx, a.claimName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		if claim, err = claims.Create(ctx, a.newClaim(pv), metav1.CreateOptions{}); apierrors.IsNotFound(err) {
			return apierrors.NewBadRequest("there is no namespace " + a.namespace)
		}
	}
	if err != nil {
		return err
	}
	if cause := misfit(claim, pv); cause != "" {
		return apierrors.NewBadRequest(fmt.Sprintf("the claim %s/%s %s: delete it, or name another", a.namespace, a.claimName, cause))
	}
	if claim.Status.Phase == corev1.ClaimBound && pv.Status.Phase == corev1.VolumeBound {
		return nil
	}
	if pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		pv.Spec.ClaimRef = &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: a.namespace, Name: a.claimName, UID: claim.UID}
		pv.Spec.AccessModes = claim.Spec.AccessModes
		if class := claim.Spec.StorageClassName; class != nil {
			pv.Spec.StorageClassName = *class
		}
		if pv.ResourceVersion == "" {
			_, err = volumes.Create(ctx, pv, metav1.CreateOptions{})
		} else {
			_, err = volumes.Update(ctx, pv, metav1.UpdateOptions{})
		}
	}
	return cmp.Or[error](err, client.NotYet("Kubernetes has yet to bind it"))
}

func (a *adoption) newVolume() *corev1.PersistentVolume {
	pv := localpv.New(a.name, a.nodeID, a.size())
	pv.Annotations[localpv.CreatedKey] = "true"
	pv.Spec.StorageClassName, pv.Spec.PersistentVolumeReclaimPolicy = localpv.Class, corev1.PersistentVolumeReclaimRetain
	pv.Spec.AccessModes, pv.Spec.VolumeMode = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, new(corev1.PersistentVolumeFilesystem)
	if a.block || a.file.GetBlock() {
		pv.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	return pv
}

// newClaim names its volume, or a waiting pod would get it a blank one.
func (a *adoption) newClaim(pv *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: a.claimName},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: pv.Spec.AccessModes, VolumeMode: pv.Spec.VolumeMode, StorageClassName: &pv.Spec.StorageClassName,
			Resources:  corev1.VolumeResourceRequirements{Requests: pv.Spec.Capacity},
			VolumeName: pv.Name,
		},
	}
}

// misfit says why a claim cannot be bound to pv.
func misfit(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) string {
	switch {
	case claim.Spec.VolumeName != "" && claim.Spec.VolumeName != pv.Name:
		return "has the volume " + claim.Spec.VolumeName
	case claim.DeletionTimestamp != nil:
		return "is being deleted"
	case *claim.Spec.VolumeMode != *pv.Spec.VolumeMode:
		return fmt.Sprintf("has volumeMode %s, and the volume %s", *claim.Spec.VolumeMode, *pv.Spec.VolumeMode)
	case claim.Spec.VolumeName == "" && claim.Spec.Resources.Requests.Storage().Cmp(*pv.Spec.Capacity.Storage()) > 0:
		return "asks for more than the volume's " + pv.Spec.Capacity.Storage().String()
	}
	return ""
}
