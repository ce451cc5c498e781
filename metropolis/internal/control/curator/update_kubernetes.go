package curator

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"metropolis.local/metropolis/internal/kubernetes/drain"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

const apiserverTimeout = 5 * time.Second

// kubernetesLink is the leader's way into Kubernetes for one round. It is made on first use.
type kubernetesLink struct {
	client    func() (kubernetes.Interface, error)
	transport *http.Transport
}

func (s *server) kubernetes(ctx context.Context) *kubernetesLink {
	link := &kubernetesLink{transport: &http.Transport{ForceAttemptHTTP2: true}}
	link.client = sync.OnceValues(func() (kubernetes.Interface, error) {
		err := errors.New("no controller runs")
		// A dead controller would cost a timeout, so those that were heard last go first.
		members := slices.Clone(s.store.backends.Get().GetMembers())
		slices.SortStableFunc(members, func(a, b *pb.Backend) int {
			return s.heartbeats.lastHeard(b.GetNodeId()).Compare(s.heartbeats.lastHeard(a.GetNodeId()))
		})
		for _, backend := range members {
			if !backend.GetApiserver() {
				continue
			}
			var client kubernetes.Interface
			if client, err = link.dial(ctx, s, backend); err == nil {
				return client, nil
			}
		}
		return nil, err
	})
	return link
}

func (l *kubernetesLink) close() { l.transport.CloseIdleConnections() }

// dial acts as that controller's own agent, since the leader need not be a controller.
func (l *kubernetesLink) dial(ctx context.Context, s *server, backend *pb.Backend) (kubernetes.Interface, error) {
	config, err := s.agentTLS(backend.GetNodeId())
	if err != nil {
		return nil, err
	}
	l.close()
	l.transport = &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true}
	client, err := kubernetes.NewForConfig(&rest.Config{Host: "https://" + ports.On(backend.GetAddress(), ports.APIServer), Transport: l.transport, QPS: -1})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, apiserverTimeout)
	defer cancel()
	return client, client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
}

func (s *server) agentTLS(controllerID string) (*tls.Config, error) {
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	request := &pb.IssueKubernetesCertificateRequest{Identity: pb.KubernetesIdentity_KUBERNETES_IDENTITY_CONTROLLER_AGENT}
	if request.PublicKey, err = x509.MarshalPKIXPublicKey(key.Public()); err != nil {
		return nil, err
	}
	node := s.store.node(controllerID)
	settings := read(s.store, func(r *records) *pb.ClusterSettings { return r.cluster.GetSettings() })
	certificate, err := s.kubernetesPKI.IssueForNode(node, settings, request)
	if err != nil {
		return nil, err
	}
	agent, err := identity.NewCredentials(key, certificate, s.kubernetesPKI.Authorities().GetIdentity())
	if err != nil {
		return nil, err
	}
	return agent.ClientTLS("kubernetes"), nil
}

// drainOrUncordon makes one attempt at a turn's step, and says what is left of it.
func (l *kubernetesLink) drainOrUncordon(ctx context.Context, turn *pb.Turn, d *drain.Drain) (obstacle string) {
	client, err := l.client()
	switch {
	case err != nil:
	case turn.GetStep() == pb.TurnStep_TURN_STEP_DRAIN:
		obstacle, err = d.Step(ctx, client)
	default:
		err = drain.Uncordon(ctx, client, turn.GetName())
	}
	if err != nil {
		return "Kubernetes fails: " + err.Error()
	}
	return obstacle
}
