package worker

import (
	"context"
	"fmt"
	"net/netip"

	"k8s.io/client-go/rest"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/kubernetes/builtin/dns"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

// clusterDNS is the name server that pods are told of. One that replaces the built-in one is
// expected where charts put it: on the tenth service address.
func (w *Worker) clusterDNS() netip.Addr {
	if w.Settings.GetBuiltins().GetDisableDns() {
		return config.ServiceIP(w.Settings, 10)
	}
	return w.gateway()
}

// nameServer serves DNS on the gateway address, to this node and its pods.
func (w *Worker) nameServer(api *event.Value[*rest.Config]) supervisor.Service {
	return func(ctx context.Context) error {
		server := dns.Server{
			Domain:     w.Settings.GetNetwork().GetDomain(),
			Clients:    []netip.Prefix{w.PodCIDR, netip.PrefixFrom(w.Address, w.Address.BitLen())},
			API:        api,
			SavedFile:  runDir + "/dns",
			ResolvConf: "/etc/resolv.conf",
		}
		for _, text := range []string{w.Settings.GetNetwork().GetPodCidr(), w.Settings.GetNetwork().GetServiceCidr()} {
			prefix, err := netip.ParsePrefix(text)
			if err != nil {
				return fmt.Errorf("reading the cluster's ranges: %w", err)
			}
			server.Cluster = append(server.Cluster, prefix)
		}
		if w.Settings.GetBuiltins().GetDisablePodNetwork() {
			// Another network shares the pod range out as it likes, and this server is then on the node's address.
			server.Clients = append(server.Clients, server.Cluster[0])
			server.Cluster = append(server.Cluster, netip.PrefixFrom(w.Address, w.Address.BitLen()))
		}

		address := ports.On(w.gateway().String(), ports.DNS)
		udp, err := freeBind().ListenPacket(ctx, "udp", address)
		if err != nil {
			return err
		}
		defer func() { _ = udp.Close() }()
		tcp, err := freeBind().Listen(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return server.Serve(ctx, udp, tcp)
	}
}
