package dns

import (
	"context"
	"fmt"
	"net/netip"

	"google.golang.org/protobuf/proto"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/metropolis/internal/network/mesh"
	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// Builtin is the cluster's DNS.
func Builtin() builtin.Builtin {
	return builtin.Builtin{
		Name:        "dns",
		Off:         (*pb.ClusterSettings_Builtins).GetDisableDns,
		WorkerRules: []*rbac.PolicyRuleApplyConfiguration{builtin.Read("", "services", "namespaces"), builtin.Read("discovery.k8s.io", "endpointslices")},
		Controller:  builtin.Half[builtin.Controller]{Run: keepService},
		Worker: builtin.Half[builtin.Worker]{
			Reads: func(s *pb.ClusterSettings) *pb.ClusterSettings { return &pb.ClusterSettings{Dns: s.GetDns()} },
			Run:   serveOnGateway,
		},
		Teardown: func() error { return nft.Delete(redirectTable) },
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
		Settings:   &pb.ClusterSettings_DNS{},
	}
	// Every node's certificate has this name, so a pod can verify the one that it runs on.
	self := &pb.ClusterSettings_DNS_Host{Name: identity.AnyNodeName, Addresses: []string{w.Gateway.String()}}
	proto.Merge(server.Settings, s.GetDns())
	server.Settings.Hosts = append(server.Settings.Hosts, self)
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

	supervisor.Start(ctx, "redirect", func(ctx context.Context) error { return redirectService(ctx, w) })
	metrics.Offer(ctx, metrics.FromLibraries("coredns_"))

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
