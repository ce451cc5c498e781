package apiserver

import (
	"context"
	"slices"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiserver/pkg/admission"

	"metropolis.local/metropolis/internal/trust/identity"
)

// Exempt returns an admission chain that leaves out the controllers' writes on which traffic depends: the
// Leases of api.address and of workers that are out of sight, and the readiness of a dead worker's pods. A
// webhook that is down would otherwise take away the address at which an admin could remove it.
func Exempt(chain admission.Interface) admission.Interface { return exempting{chain} }

type exempting struct{ admission.Interface }

func exempt(a admission.Attributes) bool {
	resource := a.GetResource().GroupResource()
	return (resource == coordinationv1.Resource("leases") || resource == corev1.Resource("pods") && a.GetSubresource() == "status") &&
		a.GetUserInfo() != nil && slices.Contains(a.GetUserInfo().GetGroups(), identity.ControllerAgentsGroup)
}

func (e exempting) Admit(ctx context.Context, a admission.Attributes, o admission.ObjectInterfaces) error {
	if chain, mutates := e.Interface.(admission.MutationInterface); mutates && !exempt(a) {
		return chain.Admit(ctx, a, o)
	}
	return nil
}

func (e exempting) Validate(ctx context.Context, a admission.Attributes, o admission.ObjectInterfaces) error {
	if chain, validates := e.Interface.(admission.ValidationInterface); validates && !exempt(a) {
		return chain.Validate(ctx, a, o)
	}
	return nil
}
