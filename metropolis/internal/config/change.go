package config

import (
	"fmt"
	"maps"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "metropolis.local/proto/metropolis/v1"
)

// hiddenPassword stands for a password in whatever is shown. Read back, it means "as before".
const hiddenPassword = "(hidden)"

// logins returns the logins in s, by what they are for. That holds all that decides where a
// password is sent, so a hidden one cannot be carried over to another host.
func logins(s *pb.ClusterSettings) map[string]*pb.ClusterSettings_Login {
	all := map[string]*pb.ClusterSettings_Login{}
	add := func(place string, login *pb.ClusterSettings_Login) {
		if login.GetPassword() != "" {
			all[quote(login.GetUsername())+" at "+place] = login
		}
	}
	add("the proxy "+s.GetProxy().GetUrl(), s.GetProxy().GetLogin())
	for _, r := range s.GetRegistries() {
		add("the registry "+r.GetHost(), r.GetLogin())
	}
	return all
}

// HidePasswords returns a copy of s that is fit to show.
func HidePasswords(s *pb.ClusterSettings) *pb.ClusterSettings {
	s = proto.CloneOf(s)
	for _, login := range logins(s) {
		login.Password = hiddenPassword
	}
	return s
}

// RestorePasswords returns a copy of s with its hidden passwords taken from the last of known that has them.
func RestorePasswords(s *pb.ClusterSettings, known ...*pb.ClusterSettings) (*pb.ClusterSettings, error) {
	s = proto.CloneOf(s)
	before := map[string]*pb.ClusterSettings_Login{}
	for _, k := range known {
		maps.Copy(before, logins(k))
	}
	for whose, login := range logins(s) {
		if login.Password != hiddenPassword {
			continue
		}
		if before[whose] == nil {
			return nil, fmt.Errorf("the password of %s is %q, but the cluster has none to keep; write it out", whose, hiddenPassword)
		}
		login.Password = before[whose].GetPassword()
	}
	return s, nil
}

// CheckChange refuses, by name, each difference that a running cluster could not take.
func CheckChange(from, to *pb.ClusterSettings) error {
	var refused []string
	for _, rule := range []struct {
		key, why string
		broken   bool
	}{
		{"name", "contexts and kubeconfigs hold it", from.GetName() != to.GetName()},
		{podKey, "pods hold addresses from it", from.GetNetwork().GetPodCidr() != to.GetNetwork().GetPodCidr()},
		{serviceKey, "Services hold addresses from it", from.GetNetwork().GetServiceCidr() != to.GetNetwork().GetServiceCidr()},
		{"network.domain", "running pods and their tokens hold it", from.GetNetwork().GetDomain() != to.GetNetwork().GetDomain()},
		{"api.address", "clients would lose the API", from.GetApi().GetAddress() != to.GetApi().GetAddress()},
		{"etcd.quota", "it may only grow, since etcd could already hold more", to.GetEtcd().GetQuotaBytes() < from.GetEtcd().GetQuotaBytes()},
		{"builtins.podNetwork", "running pods would lose their network", from.GetBuiltins().GetDisablePodNetwork() != to.GetBuiltins().GetDisablePodNetwork()},
		{"builtins.dns", "running pods would lose their name server", from.GetBuiltins().GetDisableDns() != to.GetBuiltins().GetDisableDns()},
	} {
		if rule.broken {
			refused = append(refused, fmt.Sprintf("%s (%s)", rule.key, rule.why))
		}
	}
	if len(refused) > 0 {
		return fmt.Errorf("a running cluster cannot change %s", strings.Join(refused, ", or "))
	}
	return nil
}
