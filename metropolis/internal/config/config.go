// Package config reads, checks and prints the cluster file and a node's parameters.
//
// Settings that come out of this package have every default filled in and have
// passed Validate. A mistake is never read past: it is refused with its file,
// line and cause. Render prints a file that Parse reads back unchanged.
package config

import (
	"encoding/binary"
	"errors"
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

// clusterFile describes the cluster file, and stores what it holds in s.
func clusterFile(s *pb.ClusterSettings) mapping {
	return mapping{
		"name": text(&s.Name),
		"network": mapping{
			"podCIDR":     text(&s.Network.PodCidr),
			"serviceCIDR": text(&s.Network.ServiceCidr),
			"domain": scalar(func(v string) error {
				s.Network.Domain = strings.ToLower(v)
				return nil
			}),
		},
		"api": mapping{
			"address": text(&s.Api.Address),
			"names": list(func() shape {
				return scalar(func(v string) error {
					s.Api.Names = append(s.Api.Names, strings.ToLower(v))
					return nil
				})
			}),
		},
		"certificates": mapping{
			"lifetime": scalar(func(v string) error {
				lifetime, err := parseDuration(v)
				s.Certificates.Lifetime = durationpb.New(lifetime)
				return err
			}),
		},
		"etcd": mapping{
			"quota": scalar(func(v string) (err error) {
				s.Etcd.QuotaBytes, err = parseSize(v)
				return err
			}),
		},
		"snapshots":    snapshotsShape(s.Snapshots),
		"updates":      mapping{"keys": texts(&s.Updates.Keys)},
		"builtins":     builtinsShape(s.Builtins),
		"loadBalancer": mapping{"pools": texts(&s.LoadBalancer.Pools)},
		"registries":   registriesShape(&s.Registries),
		"proxy":        proxyShape(s.Proxy),
		"extraArgs":    extraArgsShape(s.ExtraArgs),
	}
}

// Render returns s as a cluster file with every key spelt out.
func Render(s *pb.ClusterSettings) ([]byte, error) {
	type keys = yaml.MapSlice
	return yaml.MarshalWithOptions(append(keys{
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
	}, renderWorkloads(s)...), yaml.IndentSequence(true))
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
