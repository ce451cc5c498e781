package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
)

func (s *singleNode) keepKubeconfig(t *testing.T) {
	path := s.Path("kubeconfig")
	s.Kubectl(t, "config set-cluster theirs --server https://127.0.0.1:1")
	s.Metroctl(t, "kubeconfig")
	contains(t, s.Kubectl(t, "config get-clusters"), "theirs")
	before, err := os.ReadFile(path)
	must(t, err)

	_, err = s.TryMetroctl("kubectl --context theirs get nodes")
	contains(t, fmt.Sprint(err), "context was not found for specified context: theirs")
	contains(t, s.Refusal(t, "--context theirs kubectl get nodes"), "no such context")
	contains(t, s.Metroctl(t, "--context theirs kubectl version --client -o json"), "clientVersion")
	after, err := os.ReadFile(path)
	must(t, err)
	cluster.Equal(t, "the user's kubeconfig", string(after), string(before))
}

func (s *singleNode) renewCredential(t *testing.T) {
	path := s.Path("metroctl/contexts/local/kubernetes-credential.json")
	age := func(expires time.Duration) {
		var cached map[string]any
		data, err := os.ReadFile(path)
		must(t, errors.Join(err, json.Unmarshal(data, &cached)))
		cached["renew"], cached["expires"] = time.Now().Add(-time.Hour), time.Now().Add(expires)
		data, err = json.Marshal(cached)
		must(t, errors.Join(err, os.WriteFile(path, data, 0o600)))
	}
	certificate := func(flags ...string) string {
		var credential struct {
			Status struct{ ClientCertificateData string }
		}
		must(t, json.Unmarshal([]byte(s.Metroctl(t, "kubernetes-credential", flags...)), &credential))
		return credential.Status.ClientCertificateData
	}
	first := certificate()
	cluster.Equal(t, "a young certificate is kept", certificate(), first)
	age(time.Hour)
	second := certificate()
	cluster.Equal(t, "an old one is renewed", second != first, true)

	const noCurator = "--endpoints=127.0.0.1:1"
	age(time.Hour)
	cluster.Equal(t, "it serves on while no curator answers", certificate(noCurator), second)
	age(-time.Second)
	contains(t, s.Refusal(t, "kubernetes-credential --timeout 1s", noCurator), "a Kubernetes certificate")
}

func (s *singleNode) rebuildDirectory(t *testing.T) {
	must(t, os.WriteFile(s.Path("metroctl/contexts/local/cluster.json"), []byte("{"), 0o600))
	contains(t, s.Refusal(t, "node list"), "--endpoints")
	s.Metroctl(t, "node list --endpoints", s.node.Address.String())
	for _, name := range []string{s.Record(t, "node-1").GetId(), s.Record(t, "node-1").GetId()[11:17], s.node.Address.String()} {
		cluster.Equal(t, name, s.Metroctl(t, "node describe --columns Name", name), "NAME\nnode-1\n")
	}
}

func (s *singleNode) spareFiles(t *testing.T) {
	precious := cluster.File(t, "key.pem", "someone's")
	dir := filepath.Dir(precious)
	contains(t, s.Refusal(t, "cluster support", precious), "is not a support bundle")
	contains(t, s.Refusal(t, "cluster support", dir+"/absent/file"), "cannot write")
	contains(t, s.Refusal(t, "cluster support", dir+"/file", "node-9"), "no such node")
	contains(t, s.Refusal(t, "monitoring export", dir), "holds another key", "--yes")
	contains(t, s.Refusal(t, "monitoring export --every 1ms", dir), "at least 1s")
	left, err := os.ReadDir(dir)
	data, readErr := os.ReadFile(precious)
	must(t, errors.Join(err, readErr))
	cluster.Equal(t, "what the refusals left", fmt.Sprint(len(left), " ", string(data)), "1 someone's")

	contains(t, s.Metroctl(t, "monitoring export --yes", dir), "holds the credentials")
	info, err := os.Stat(precious)
	must(t, err)
	cluster.Equal(t, "the key's mode", info.Mode(), 0o600)
}
