package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goccy/go-yaml"
	"google.golang.org/protobuf/proto"

	pb "metropolis.local/proto/metropolis/v1"
)

const passwordMeaning = "The [password](../settings.md#passwords) of `username`."

// A field is a key of the cluster file, where its value is kept, and the part of a cluster that it is about.
type field[T any] struct {
	key   string
	value *T
	part  string
}

// switches lists the keys under builtins. The file says what is on, and b what is off.
func switches(b *pb.ClusterSettings_Builtins) []field[bool] {
	return []field[bool]{
		{"podNetwork", &b.DisablePodNetwork, "the WireGuard pod network"},
		{"kubeProxy", &b.DisableKubeProxy, "kube-proxy"},
		{"dns", &b.DisableDns, "the cluster's DNS"},
		{"volumes", &b.DisableVolumes, "node-local volumes"},
		{"networkPolicy", &b.DisableNetworkPolicy, "NetworkPolicy, which needs `podNetwork`"},
		{"loadBalancer", &b.DisableLoadBalancer, "LoadBalancer Services"},
	}
}

// components lists the keys under extraArgs.
func components(a *pb.ClusterSettings_ExtraArgs) []field[[]string] {
	return []field[[]string]{
		{"apiserver", &a.Apiserver, "the apiserver"},
		{"controllerManager", &a.ControllerManager, "the controller-manager"},
		{"scheduler", &a.Scheduler, "the scheduler"},
		{"kubelet", &a.Kubelet, "the kubelet"},
		{"kubeProxy", &a.KubeProxy, "kube-proxy"},
	}
}

func builtinsShape(b *pb.ClusterSettings_Builtins) mapping {
	m := mapping{}
	for _, disabled := range switches(b) {
		m[disabled.key] = setting{scalar(func(v string) error {
			if v != "true" && v != "false" {
				return fmt.Errorf("%s is neither true nor false", quote(v))
			}
			*disabled.value = v == "false"
			return nil
		}), "`false` [turns off](../workloads.md#replacing-a-built-in) " + disabled.part + "."}
	}
	return m
}

func extraArgsShape(a *pb.ClusterSettings_ExtraArgs) mapping {
	m := mapping{}
	for _, args := range components(a) {
		m[args.key] = setting{texts(args.value), "[More flags](../settings.md#extra-flags) for " + args.part + "."}
	}
	return m
}

func registriesShape(registries *[]*pb.ClusterSettings_Registry) list {
	return func() shape {
		r := &pb.ClusterSettings_Registry{Login: &pb.ClusterSettings_Login{}}
		*registries = append(*registries, r)
		return mapping{
			"host":    setting{text(&r.Host), "Required: a registry as images name it, or a mirror as its URL names it, with the port if there is one."},
			"mirrors": setting{texts(&r.Mirrors), "URLs to try in order, before the host itself."},
			"ca": setting{scalar(func(v string) error {
				if r.Ca = strings.TrimSpace(v); strings.Contains(v, "PRIVATE KEY") {
					return errors.New("this holds a private key; give only the certificates")
				}
				return nil
			}), "The text of PEM certificates to trust for this host, beside the public ones."},
			"username": setting{text(&r.Login.Username), "The login at this host, for pods that bring no pull secret for the image."},
			"password": setting{text(&r.Login.Password), passwordMeaning},
		}
	}
}

func proxyShape(p *pb.ClusterSettings_Proxy) mapping {
	return mapping{
		"url":      setting{text(&p.Url), "An HTTP proxy for pulling images. Pods do not inherit it."},
		"username": setting{text(&p.Login.Username), "The login at the proxy."},
		"password": setting{text(&p.Login.Password), passwordMeaning},
		"except":   setting{texts(&p.Except), "Domains, addresses and CIDRs to reach directly."},
	}
}

// addSections makes room for the sections that are absent by default.
func addSections(s *pb.ClusterSettings) {
	proto.Merge(s, &pb.ClusterSettings{
		Builtins:     &pb.ClusterSettings_Builtins{},
		LoadBalancer: &pb.ClusterSettings_LoadBalancer{},
		Proxy:        &pb.ClusterSettings_Proxy{Login: &pb.ClusterSettings_Login{}},
		ExtraArgs:    &pb.ClusterSettings_ExtraArgs{},
		Updates:      &pb.ClusterSettings_Updates{},
	})
}

// dropEmptySections undoes addSections, so that files which mean the same give equal settings.
func dropEmptySections(s *pb.ClusterSettings) {
	for _, r := range s.Registries {
		r.Login = unlessEmpty(r.Login)
	}
	s.Proxy.Login = unlessEmpty(s.Proxy.Login)
	s.Builtins, s.LoadBalancer = unlessEmpty(s.Builtins), unlessEmpty(s.LoadBalancer)
	s.Proxy, s.ExtraArgs, s.Updates = unlessEmpty(s.Proxy), unlessEmpty(s.ExtraArgs), unlessEmpty(s.Updates)
}

func unlessEmpty[M proto.Message](m M) (none M) {
	if proto.Size(m) == 0 {
		return none
	}
	return m
}

// renderWorkloads returns the sections from builtins on.
func renderWorkloads(s *pb.ClusterSettings) yaml.MapSlice {
	s = proto.CloneOf(s)
	addSections(s)
	var builtins, extraArgs yaml.MapSlice
	for _, disabled := range switches(s.Builtins) {
		builtins = append(builtins, yaml.MapItem{Key: disabled.key, Value: !*disabled.value})
	}
	for _, args := range components(s.ExtraArgs) {
		extraArgs = append(extraArgs, yaml.MapItem{Key: args.key, Value: quotedAll(*args.value)})
	}
	var registries []yaml.MapSlice
	for _, r := range s.Registries {
		registries = append(registries, yaml.MapSlice{
			{Key: "host", Value: r.GetHost()},
			{Key: "mirrors", Value: r.GetMirrors()},
			{Key: "ca", Value: quoted(r.GetCa())},
			{Key: "username", Value: quoted(r.GetLogin().GetUsername())},
			{Key: "password", Value: quoted(r.GetLogin().GetPassword())},
		})
	}
	return yaml.MapSlice{
		{Key: "builtins", Value: builtins},
		{Key: "loadBalancer", Value: yaml.MapSlice{{Key: "pools", Value: s.LoadBalancer.Pools}}},
		{Key: "registries", Value: registries},
		{Key: "proxy", Value: yaml.MapSlice{
			{Key: "url", Value: s.Proxy.Url},
			{Key: "username", Value: quoted(s.Proxy.Login.Username)},
			{Key: "password", Value: quoted(s.Proxy.Login.Password)},
			{Key: "except", Value: s.Proxy.Except},
		}},
		{Key: "extraArgs", Value: extraArgs},
	}
}

// quoted is free text. The encoder's own choice of when to quote does not always read back.
type quoted string

func (q quoted) MarshalYAML() ([]byte, error) { return fmt.Appendf(nil, "%q", string(q)), nil }

func quotedAll(values []string) (all []quoted) {
	for _, v := range values {
		all = append(all, quoted(v))
	}
	return all
}
