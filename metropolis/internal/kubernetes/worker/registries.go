package worker

import (
	"bytes"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/pelletier/go-toml/v2"

	"metropolis.local/metropolis/internal/storage"
	pb "metropolis.local/proto/metropolis/v1"
)

const registriesDir = runDir + "/registries"

type criRegistry struct {
	HostsDir string `toml:"config_path"`
	// Logins go here and not in a host's headers, so that containerd can trade them for a token,
	// and a pod's own pull secret comes first.
	Logins map[string]criLogin `toml:"configs,omitempty"`
}

type criLogin struct {
	Auth struct {
		Username string `toml:"username"`
		Password string `toml:"password"`
	} `toml:"auth"`
}

// registryHost is one table of a hosts.toml: the origin's, or a mirror's.
type registryHost struct {
	CA           string   `toml:"ca,omitempty"`
	Capabilities []string `toml:"capabilities,omitempty"`
	OverridePath bool     `toml:"override_path,omitempty"`
}

// configureRegistries replaces dir with a directory for each registry, as containerd reads them.
func configureRegistries(dir string, registries []*pb.ClusterSettings_Registry) (criRegistry, error) {
	c := criRegistry{HostsDir: dir, Logins: map[string]criLogin{}}
	if err := storage.RemoveTree(dir); err != nil {
		return c, err
	}
	authorities := map[string]string{}
	for _, r := range registries {
		if r.GetLogin() != nil {
			var login criLogin
			login.Auth.Username, login.Auth.Password = r.GetLogin().GetUsername(), r.GetLogin().GetPassword()
			// containerd looks for a login under the host that it dials, which is not always the one named.
			dialed, err := docker.DefaultHost(r.GetHost())
			if err != nil {
				return c, err
			}
			c.Logins[dialed] = login
		}
		if r.GetCa() != "" {
			authorities[r.GetHost()] = filepath.Join(dir, r.GetHost(), "ca.pem")
			if err := storage.WriteDerived(authorities[r.GetHost()], []byte(r.GetCa())); err != nil {
				return c, err
			}
		}
	}
	for _, r := range registries {
		hosts, err := hostsFile(r, authorities)
		if err != nil {
			return c, fmt.Errorf("describing the registry %s: %w", r.GetHost(), err)
		}
		if err := storage.WriteDerived(filepath.Join(dir, r.GetHost(), "hosts.toml"), hosts); err != nil {
			return c, err
		}
	}
	return c, nil
}

// hostsFile encodes one table at a time, since mirrors are tried in the order of the file.
func hostsFile(r *pb.ClusterSettings_Registry, authorities map[string]string) ([]byte, error) {
	var file bytes.Buffer
	if err := toml.NewEncoder(&file).Encode(registryHost{CA: authorities[r.GetHost()]}); err != nil {
		return nil, err
	}
	file.WriteString("[host]\n")
	for _, mirror := range r.GetMirrors() {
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
