// Package config reads, checks and prints the cluster file and a node's parameters.
//
// Settings that come out of this package have every default filled in and have
// passed Validate. A mistake is never read past: it is refused with its file,
// line and cause. Render prints a file that Parse reads back unchanged.
package config

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/goccy/go-yaml"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "metropolis.local/proto/metropolis/v1"
)

// Default returns the settings of an empty cluster file.
func Default() *pb.ClusterSettings {
	return &pb.ClusterSettings{
		Name: "metropolis",
		Network: &pb.ClusterSettings_Network{
			PodCidr:     "10.192.0.0/11",
			ServiceCidr: "10.224.0.0/16",
			Domain:      "cluster.local",
		},
		Api:          &pb.ClusterSettings_API{},
		Certificates: &pb.ClusterSettings_Certificates{Lifetime: durationpb.New(720 * time.Hour)},
		Etcd:         &pb.ClusterSettings_Etcd{QuotaBytes: 4 << 30},
		Snapshots:    &pb.ClusterSettings_Snapshots{Interval: durationpb.New(time.Hour), Keep: 24},
	}
}

// Load reads the cluster file at path.
func Load(path string) (*pb.ClusterSettings, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data)
}

// Parse reads a cluster file from data. Errors call it fileName.
func Parse(fileName string, data []byte) (*pb.ClusterSettings, error) {
	s := Default()
	addSections(s)
	doc, err := decode(fileName, data, clusterFile(s))
	if err != nil {
		return nil, err
	}
	dropEmptySections(s)
	err = Validate(s)
	if bad, ok := errors.AsType[*settingError](err); ok {
		return nil, doc.locate(bad, bad.keys...)
	}
	return s, err
}

// clusterFile describes the cluster file, and stores what it holds in s. Reference is made from it.
func clusterFile(s *pb.ClusterSettings) mapping {
	return mapping{
		"name": setting{text(&s.Name), "The cluster's name: up to 63 lower-case letters, digits and hyphens."},
		"network": mapping{
			"podCIDR": setting{text(&s.Network.PodCidr),
				"Pods' addresses, from a /8 to a /24. Each node takes a /24, so the default has room for 8,192."},
			"serviceCIDR": setting{text(&s.Network.ServiceCidr),
				"Services' addresses, from a /12 to a /28. The first is the Kubernetes API's, and the tenth is DNS's."},
			"domain": setting{scalar(func(v string) error {
				s.Network.Domain = strings.ToLower(v)
				return nil
			}), "The DNS domain of Services."},
		},
		"api": mapping{
			"address": setting{text(&s.Api.Address), "A free address on the nodes' network, which floats among the controllers."},
			"names": setting{list(func() shape {
				return scalar(func(v string) error {
					s.Api.Names = append(s.Api.Names, strings.ToLower(v))
					return nil
				})
			}), fmt.Sprintf("Up to %d more DNS names and addresses for the Kubernetes API's certificate. Quote a wildcard: `\"*.example.com\"`.", maxNames)},
		},
		"certificates": mapping{
			"lifetime": setting{scalar(func(v string) error {
				lifetime, err := parseDuration(v)
				s.Certificates.Lifetime = durationpb.New(lifetime)
				return err
			}), "How long Kubernetes' certificates last, " + between(minLifetime, maxLifetime, formatDuration) +
				". They [renew themselves](../upkeep.md#certificates)."},
		},
		"etcd": mapping{
			"quota": setting{scalar(func(v string) (err error) {
				s.Etcd.QuotaBytes, err = parseSize(v)
				return err
			}), "The most that etcd stores, " + between(minQuota, maxQuota, formatSize) +
				". When it is reached, see [upkeep](../upkeep.md#etcd-is-full)."},
		},
		"snapshots": snapshotsShape(s.Snapshots),
		"updates": mapping{"keys": setting{texts(&s.Updates.Keys),
			fmt.Sprintf("Up to %d public keys that may [sign updates](../update.md#keys), beside that of the cluster's first image.", maxUpdateKeys)}},
		"builtins": builtinsShape(s.Builtins),
		"loadBalancer": mapping{"pools": setting{texts(&s.LoadBalancer.Pools),
			"Free addresses on the nodes' network for [LoadBalancer Services](../network.md#services): CIDRs, or ranges with a hyphen."}},
		"registries": registriesShape(&s.Registries),
		"proxy":      proxyShape(s.Proxy),
		"extraArgs":  extraArgsShape(s.ExtraArgs),
	}
}

// Render returns s as a cluster file with every key spelt out.
func Render(s *pb.ClusterSettings) ([]byte, error) {
	return yaml.MarshalWithOptions(spellOut(s), yaml.IndentSequence(true))
}

func spellOut(s *pb.ClusterSettings) yaml.MapSlice {
	type keys = yaml.MapSlice
	return append(keys{
		{Key: "name", Value: s.GetName()},
		{Key: "network", Value: keys{
			{Key: "podCIDR", Value: s.GetNetwork().GetPodCidr()},
			{Key: "serviceCIDR", Value: s.GetNetwork().GetServiceCidr()},
			{Key: "domain", Value: s.GetNetwork().GetDomain()},
		}},
		{Key: "api", Value: keys{
			{Key: "address", Value: s.GetApi().GetAddress()},
			{Key: "names", Value: s.GetApi().GetNames()},
		}},
		{Key: "certificates", Value: keys{
			{Key: "lifetime", Value: formatDuration(s.GetCertificates().GetLifetime().AsDuration())},
		}},
		{Key: "etcd", Value: keys{
			{Key: "quota", Value: formatSize(s.GetEtcd().GetQuotaBytes())},
		}},
		{Key: "snapshots", Value: keys{
			{Key: "interval", Value: formatDuration(s.GetSnapshots().GetInterval().AsDuration())},
			{Key: "keep", Value: s.GetSnapshots().GetKeep()},
		}},
		{Key: "updates", Value: keys{{Key: "keys", Value: s.GetUpdates().GetKeys()}}},
	}, renderWorkloads(s)...)
}

// ServiceIP returns the n-th address of the service range: 1 is the apiserver's
// and 10 is DNS's. If the range has no such address, the result is not valid.
func ServiceIP(s *pb.ClusterSettings, n int) netip.Addr {
	services, err := parseRange(s.GetNetwork().GetServiceCidr())
	if err != nil || n < 0 || int64(n) >= 1<<(32-services.Bits()) {
		return netip.Addr{}
	}
	ip := services.Addr().As4()
	binary.BigEndian.PutUint32(ip[:], binary.BigEndian.Uint32(ip[:])+uint32(n))
	return netip.AddrFrom4(ip)
}
