package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goccy/go-yaml"
	"google.golang.org/protobuf/proto"

	pb "metropolis.local/proto/metropolis/v1"
)

// A field is a key of the cluster file, and where its value is kept.
type field[T any] struct {
	key   string
	value *T
}

// switches lists the keys under builtins. The file says what is on, and b what is off.
func switches(b *pb.ClusterSettings_Builtins) []field[bool] {
	return []field[bool]{
		{"podNetwork", &b.DisablePodNetwork},
		{"kubeProxy", &b.DisableKubeProxy},
		{"dns", &b.DisableDns},
		{"volumes", &b.DisableVolumes},
		{"networkPolicy", &b.DisableNetworkPolicy},
		{"loadBalancer", &b.DisableLoadBalancer},
	}
}

// components lists the keys under extraArgs.
func components(a *pb.ClusterSettings_ExtraArgs) []field[[]string] {
	return []field[[]string]{
		{"apiserver", &a.Apiserver},
		{"controllerManager", &a.ControllerManager},
		{"scheduler", &a.Scheduler},
		{"kubelet", &a.Kubelet},
		{"kubeProxy", &a.KubeProxy},
	}
}

func builtinsShape(b *pb.ClusterSettings_Builtins) mapping {
	m := mapping{}
	for _, disabled := range switches(b) {
		m[disabled.key] = scalar(func(v string) error {
			if v != "true" && v != "false" {
				return fmt.Errorf("%s is neither true nor false", quote(v))
			}
			*disabled.value = v == "false"
			return nil
		})
	}
	return m
}

func extraArgsShape(a *pb.ClusterSettings_ExtraArgs) mapping {
	m := mapping{}
	for _, args := range components(a) {
		m[args.key] = texts(args.value)
	}
	return m
}

func registriesShape(registries *[]*pb.ClusterSettings_Registry) list {
	return func() shape {
		r := &pb.ClusterSettings_Registry{Login: &pb.ClusterSettings_Login{}}
		*registries = append(*registries, r)
		return mapping{
			"host":    text(&r.Host),
			"mirrors": texts(&r.Mirrors),
			"ca": scalar(func(v string) error {
				if r.Ca = strings.TrimSpace(v); strings.Contains(v, "PRIVATE KEY") {
					return errors.New("this holds a private key; give only the certificates")
				}
				return nil
			}),
			"username": text(&r.Login.Username),
			"password": text(&r.Login.Password),
		}
	}
}

func proxyShape(p *pb.ClusterSettings_Proxy) mapping {
	return mapping{
		"url":      text(&p.Url),
		"username": text(&p.Login.Username),
		"password": text(&p.Login.Password),
		"except":   texts(&p.Except),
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
