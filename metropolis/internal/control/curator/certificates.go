package curator

import (
	"context"
	"errors"
	"net"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/trust/pki"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) IssuePeerCertificate(ctx context.Context, _ *pb.IssuePeerCertificateRequest) (*pb.IssuePeerCertificateResponse, error) {
	node := s.callingNode(ctx)
	if node.GetSeat() == nil {
		return nil, status.Error(codes.PermissionDenied, "this node is not a member of etcd")
	}
	certificate, err := s.clusterPKI.IssueEtcdPeer(node.GetPublicKey())
	if err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	return &pb.IssuePeerCertificateResponse{Certificate: certificate, Authority: s.clusterPKI.EtcdPeer.Certificate.Raw}, nil
}

func (s *server) IssueKubernetesCertificate(ctx context.Context, request *pb.IssueKubernetesCertificateRequest) (*pb.IssueKubernetesCertificateResponse, error) {
	// Pods trust the kubelets' CA, so a mere worker must not pass for a controller with it.
	if request.GetIdentity() == pb.KubernetesIdentity_KUBERNETES_IDENTITY_KUBELET_SERVING && s.callingNode(ctx).GetSeat() == nil {
		for _, member := range s.store.Backends.Get().GetMembers() {
			if net.ParseIP(member.GetAddress()).Equal(net.ParseIP(request.GetAddress())) && s.liveness.Health(member.GetNodeId()) != pb.Health_HEALTH_HEARTBEAT_TIMEOUT {
				return nil, status.Errorf(codes.PermissionDenied, "%s is the address of %s", member.GetAddress(), member.GetName())
			}
		}
	}
	certificate, err := s.kubernetesPKI.IssueForNode(s.callingNode(ctx), s.callersSettings(ctx), request)
	if errors.Is(err, pki.ErrRoleNotHeld) {
		return nil, status.Error(codes.PermissionDenied, err.Error())
	} else if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return &pb.IssueKubernetesCertificateResponse{Certificate: certificate, Authorities: s.kubernetesPKI.Authorities()}, nil
}

func (s *server) GetKubernetesKeys(ctx context.Context, _ *pb.GetKubernetesKeysRequest) (*pb.GetKubernetesKeysResponse, error) {
	if s.callingNode(ctx).GetRoles().GetKubernetesController() == nil {
		return nil, status.Error(codes.PermissionDenied, "this node is not a KubernetesController")
	}
	return s.kubernetesPKI.ControllerKeys(), nil
}

func (s *server) IssueKubernetesCredential(ctx context.Context, request *pb.IssueKubernetesCredentialRequest) (*pb.IssueKubernetesCredentialResponse, error) {
	certificate, err := s.kubernetesPKI.IssueForUser(s.store.Admitted.Get()[rpc.CallerOf(ctx).ID], s.callersSettings(ctx), request.GetPublicKey())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return &pb.IssueKubernetesCredentialResponse{Certificate: certificate, Authority: s.kubernetesPKI.Authorities().GetIdentity()}, nil
}

func (s *server) callersSettings(ctx context.Context) *pb.ClusterSettings {
	return store.Read(s.store, func(r *store.Records) *pb.ClusterSettings {
		_, settings := r.ServedSettings(rpc.CallerOf(ctx).ID)
		return settings
	})
}
