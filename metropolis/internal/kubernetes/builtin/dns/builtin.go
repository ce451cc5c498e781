package dns

import (
	"context"
	"fmt"
	"net/netip"

	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/network/mesh"
	"metropolis.local/metropolis/internal/ports"
	pb "metropolis.local/proto/metropolis/v1"
)

// Builtin is the cluster's DNS.
func Builtin() builtin.Builtin {
	return builtin.Builtin{
		Name:        "dns",
		Off:         (*pb.ClusterSettings_Builtins).GetDisableDns,
		WorkerRules: []*rbac.PolicyRuleApplyConfiguration{builtin.Read("", "services", "namespaces"), builtin.Read("discovery.k8s.io", "endpointslices")},
		Worker:      builtin.Half[builtin.Worker]{Run: serveOnGateway},
	}
}

// serveOnGateway answers the node and its pods.
func serveOnGateway(ctx context.Context, w builtin.Worker, s *pb.ClusterSettings) error {
	own := netip.PrefixFrom(w.Address, w.Address.BitLen())
	server := Server{
		Domain:     s.GetNetwork().GetDomain(),
		Clients:    []netip.Prefix{w.PodCIDR, own},
		API:        w.API,
		SavedFile:  w.Dir + "/dns",
		ResolvConf: "/etc/resolv.conf",
	}
	for _, text := range []string{s.GetNetwork().GetPodCidr(), s.GetNetwork().GetServiceCidr()} {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			return fmt.Errorf("reading the cluster's ranges: %w", err)
		}
		server.Cluster = append(server.Cluster, prefix)
	}
	if w.Gateway == w.Address {
		// Another pod network shares the range out as it likes.
		server.Clients = append(server.Clients, server.Cluster[0])
		server.Cluster = append(server.Cluster, own)
	}

	address := ports.On(w.Gateway.String(), ports.DNS)
	udp, err := mesh.FreeBind().ListenPacket(ctx, "udp", address)
	if err != nil {
		return err
	}
	defer udp.Close()
	tcp, err := mesh.FreeBind().Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return server.Serve(ctx, udp, tcp)
}
