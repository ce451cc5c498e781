package worker

import (
	"bytes"
	"cmp"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/pelletier/go-toml/v2"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/storage"
	pb "metropolis.local/proto/metropolis/v1"
)

const registriesDir = runDir + "/registries"

type criRegistry struct {
	HostsDir string `toml:"config_path"`
}

// registryHost is one table of a hosts.toml: the origin's, or a mirror's.
type registryHost struct {
	CA           string   `toml:"ca,omitempty"`
	Capabilities []string `toml:"capabilities,omitempty"`
	OverridePath bool     `toml:"override_path,omitempty"`
}

// configureRegistries replaces dir with a directory for each registry, as containerd reads them.
func configureRegistries(dir string, registries []*pb.ClusterSettings_Registry) error {
	if err := storage.RemoveTree(dir); err != nil {
		return err
	}
	authorities := map[string]string{}
	for _, r := range registries {
		if r.GetCa() != "" {
			authorities[r.GetHost()] = filepath.Join(dir, r.GetHost(), "ca.pem")
			if err := storage.WriteDerived(authorities[r.GetHost()], []byte(r.GetCa())); err != nil {
				return err
			}
		}
	}
	for _, r := range registries {
		hosts, err := hostsFile(r.GetHost(), mirrorsOf(r.GetHost(), registries), authorities)
		if err != nil {
			return fmt.Errorf("describing the registry %s: %w", r.GetHost(), err)
		}
		name := strings.ReplaceAll(r.GetHost(), config.AnyRegistry, "_default")
		if err := storage.WriteDerived(filepath.Join(dir, name, "hosts.toml"), hosts); err != nil {
			return err
		}
	}
	return nil
}

func entryOf(host string, registries []*pb.ClusterSettings_Registry) *pb.ClusterSettings_Registry {
	if i := slices.IndexFunc(registries, func(r *pb.ClusterSettings_Registry) bool { return r.GetHost() == host }); i >= 0 {
		return registries[i]
	}
	return nil
}

func mirrorsOf(host string, registries []*pb.ClusterSettings_Registry) []string {
	if own := entryOf(host, registries).GetMirrors(); len(own) > 0 {
		return own
	}
	return entryOf(config.AnyRegistry, registries).GetMirrors()
}

// loginsFor returns the logins at the hosts that a pull of image may dial, in the order in which it does.
func loginsFor(image string, registries []*pb.ClusterSettings_Registry) (logins []*cri.AuthConfig) {
	named, err := reference.ParseDockerRef(image)
	if err != nil {
		return nil
	}
	var hosts []string
	for _, mirror := range mirrorsOf(reference.Domain(named), registries) {
		if u, err := url.Parse(mirror); err == nil {
			hosts = append(hosts, u.Host)
		}
	}
	for _, host := range slices.Compact(append(hosts, reference.Domain(named))) {
		// The host that containerd dials is not always the one named, and a login may be given under either.
		dialed, _ := docker.DefaultHost(host) // It never fails.
		if login := cmp.Or(entryOf(host, registries).GetLogin(), entryOf(dialed, registries).GetLogin()); login != nil {
			logins = append(logins, &cri.AuthConfig{Username: login.GetUsername(), Password: login.GetPassword(), ServerAddress: "https://" + dialed})
		}
	}
	return logins
}

// hostsFile encodes one table at a time, since mirrors are tried in the order of the file.
func hostsFile(host string, mirrors []string, authorities map[string]string) ([]byte, error) {
	var file bytes.Buffer
	if err := toml.NewEncoder(&file).Encode(registryHost{CA: authorities[host]}); err != nil {
		return nil, err
	}
	file.WriteString("[host]\n")
	for _, mirror := range mirrors {
		mirror = strings.TrimRight(mirror, "/")
		u, err := url.Parse(mirror)
		if err != nil {
			return nil, err
		}
		fmt.Fprintf(&file, "[host.%q]\n", mirror)
		err = toml.NewEncoder(&file).Encode(registryHost{
			CA:           authorities[u.Host],
			Capabilities: []string{"pull", "resolve"},
			OverridePath: strings.HasPrefix(u.Path, "/v2/"), // a project within a registry
		})
		if err != nil {
			return nil, err
		}
	}
	return file.Bytes(), nil
}

// proxyEnv returns the variables that send containerd's pulls through a proxy.
func proxyEnv(proxy *pb.ClusterSettings_Proxy) ([]string, error) {
	if proxy.GetUrl() == "" {
		return nil, nil
	}
	u, err := url.Parse(proxy.GetUrl())
	if err != nil {
		return nil, fmt.Errorf("proxy.url: %w", err)
	}
	if login := proxy.GetLogin(); login != nil {
		u.User = url.UserPassword(login.GetUsername(), login.GetPassword())
	}
	return []string{"HTTP_PROXY=" + u.String(), "HTTPS_PROXY=" + u.String(), "NO_PROXY=" + strings.Join(proxy.GetExcept(), ",")}, nil
}
