package dns

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/coredns/caddy"
	"github.com/coredns/caddy/caddyfile"
	"github.com/coredns/coredns/plugin"
	"github.com/coredns/coredns/plugin/kubernetes"
	"github.com/coredns/coredns/plugin/pkg/nonwriter"
	"github.com/coredns/coredns/request"
	"github.com/miekg/dns"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

// stanza holds the settings that the plugin takes only as text. An "insecure"
// pod record is made from its name alone, which spares each node a watch on all pods.
const stanza = `kubernetes {
	pods insecure
	fallthrough in-addr.arpa ip6.arpa
	ttl 30
}`

// records answers for the cluster's names and addresses, and passes on the rest.
type records struct {
	zone string
	next plugin.Handler
	file string

	plugin event.Value[*kubernetes.Kubernetes] // unset while no record is known
}

func (r *records) Name() string { return "records" }

func (r *records) ServeDNS(ctx context.Context, w dns.ResponseWriter, query *dns.Msg) (int, error) {
	if k := r.plugin.Get(); k != nil {
		return k.ServeDNS(ctx, w, query)
	}
	if dns.IsSubDomain(r.zone, query.Question[0].Name) {
		return dns.RcodeServerFailure, nil
	}
	return r.next.ServeDNS(ctx, w, query)
}

// follow keeps the records current until ctx ends.
func (r *records) follow(ctx context.Context, api *event.Value[builtin.API]) error {
	supervisor.WaitingFor(ctx, "an apiserver")
	reached, err := api.Await(ctx, nil)
	if err != nil {
		return err
	}
	k, err := r.newPlugin()
	if err != nil {
		return err
	}
	k.ClientConfig = fixedConfig{config: reached.Config}
	if _, _, err := k.InitKubeCache(ctx); err != nil {
		return fmt.Errorf("making an API client: %w", err)
	}
	var informers sync.WaitGroup
	defer informers.Wait()
	informers.Go(k.APIConn.Run)
	defer func() { _ = k.APIConn.Stop() }() // only a second Stop fails
	if !cache.WaitForCacheSync(ctx.Done(), k.APIConn.HasSynced) {
		return ctx.Err()
	}
	r.plugin.Set(k)
	supervisor.Note(ctx, "")
	supervisor.Healthy(ctx)
	r.keepSaved(ctx, k)
	return ctx.Err()
}

// newPlugin returns one that has no source of records yet.
func (r *records) newPlugin() (*kubernetes.Kubernetes, error) {
	parser := &caddy.Controller{
		Dispenser:       caddyfile.NewDispenser("", strings.NewReader(stanza)),
		ServerBlockKeys: []string{r.zone, "in-addr.arpa", "ip6.arpa"},
	}
	parser.Next()
	k, err := kubernetes.ParseStanza(parser)
	if err != nil {
		return nil, fmt.Errorf("configuring the zone %s: %w", r.zone, err)
	}
	k.Next, k.Upstream = r.next, r
	return k, nil
}

// Lookup resolves the target of an ExternalName Service. It never fails, or the
// client would not be given the alias either.
func (r *records) Lookup(ctx context.Context, state request.Request, name string, qtype uint16) (*dns.Msg, error) {
	w := nonwriter.New(state.W)
	if _, err := r.next.ServeDNS(ctx, w, state.NewWithQuestion(name, qtype).Req); err != nil || w.Msg == nil {
		return new(dns.Msg), nil
	}
	return w.Msg, nil
}

// kubeconfig is the form in which the plugin takes its client's configuration.
type kubeconfig = clientcmd.ClientConfig

// fixedConfig has the one method of a kubeconfig that the plugin calls.
type fixedConfig struct {
	kubeconfig
	config *rest.Config
}

func (c fixedConfig) ClientConfig() (*rest.Config, error) { return rest.CopyConfig(c.config), nil }
