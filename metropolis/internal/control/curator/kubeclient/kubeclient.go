// Package kubeclient is the leader's way into Kubernetes. The leader need not be a controller, so it
// acts as the agent of whichever controller answers.
package kubeclient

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

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/pki"
	pb "metropolis.local/proto/metropolis/v1"
)

// Timeout bounds one request.
const Timeout = 5 * time.Second

// A Dialer opens links.
type Dialer struct {
	Store *store.Store
	PKI   *pki.Kubernetes
	// LastHeard returns the time of a node's last heartbeat.
	LastHeard func(nodeID string) time.Time
}

// A Link serves one round of work.
type Link struct {
	// Client connects on first use.
	Client    func() (kubernetes.Interface, error)
	transport *http.Transport
}

// Open returns a link that the caller must close.
func (d *Dialer) Open(ctx context.Context) *Link {
	link := &Link{transport: &http.Transport{ForceAttemptHTTP2: true}}
	link.Client = sync.OnceValues(func() (kubernetes.Interface, error) {
		err := errors.New("no controller runs")
		// A dead controller would cost a timeout, so those that were heard last go first.
		members := slices.Clone(d.Store.Backends.Get().GetMembers())
		slices.SortStableFunc(members, func(a, b *pb.Backend) int {
			return d.LastHeard(b.GetNodeId()).Compare(d.LastHeard(a.GetNodeId()))
		})
		for _, backend := range members {
			if !backend.GetApiserver() {
				continue
			}
			var client kubernetes.Interface
			if client, err = link.dial(ctx, d, backend); err == nil {
				return client, nil
			}
		}
		return nil, err
	})
	return link
}

// Close ends the link's connections.
func (l *Link) Close() { l.transport.CloseIdleConnections() }

func (l *Link) dial(ctx context.Context, d *Dialer, backend *pb.Backend) (kubernetes.Interface, error) {
	config, err := d.agentTLS(backend.GetNodeId())
	if err != nil {
		return nil, err
	}
	l.Close()
	l.transport = &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true}
	client, err := kubernetes.NewForConfig(&rest.Config{Host: "https://" + ports.On(backend.GetAddress(), ports.APIServer), Transport: l.transport, QPS: -1})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	return client, client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
}

func (d *Dialer) agentTLS(controllerID string) (*tls.Config, error) {
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	request := &pb.IssueKubernetesCertificateRequest{Identity: pb.KubernetesIdentity_KUBERNETES_IDENTITY_CONTROLLER_AGENT}
	if request.PublicKey, err = x509.MarshalPKIXPublicKey(key.Public()); err != nil {
		return nil, err
	}
	node := d.Store.Node(controllerID)
	settings := store.Read(d.Store, func(r *store.Records) *pb.ClusterSettings { return r.Cluster.GetSettings() })
	certificate, err := d.PKI.IssueForNode(node, settings, request)
	if err != nil {
		return nil, err
	}
	agent, err := identity.NewCredentials(key, certificate, d.PKI.Authorities().GetIdentity())
	if err != nil {
		return nil, err
	}
	return agent.ClientTLS("kubernetes"), nil
}
