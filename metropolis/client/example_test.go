package client_test

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestAProgramInAnotherModule(t *testing.T) {
	goInExample := func(args ...string) string {
		var stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Stderr = "example", &stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("go %v: %v\n%s", args, err, &stderr)
		}
		return string(out)
	}
	for module := range strings.Lines(goInExample("list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}")) {
		if module == "metropolis.local\n" || strings.Contains(module, "k8s.io") || strings.Contains(module, "etcd") {
			t.Errorf("the client brings in %s", module)
		}
	}

	ca, dir := issue(nil), t.TempDir()
	user, curator := issue(&ca), startCurator(t, &ca)
	for name, block := range map[string]*pem.Block{
		"key.pem":         {Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(user.Key))},
		"certificate.pem": {Type: "CERTIFICATE", Bytes: user.Certificate.Raw},
		"authority.pem":   {Type: "CERTIFICATE", Bytes: user.Authority.Raw},
	} {
		must(0, os.WriteFile(filepath.Join(dir, name), pem.EncodeToMemory(block), 0o600))
	}
	if listed := goInExample("run", ".", dir, curator.address); strings.TrimSpace(listed) != curator.address {
		t.Errorf("listed %q, want the one node", listed)
	}
	if change := curator.roleChange.Load(); change.GetNode().GetId() != curator.address || !change.GetKubernetesWorker() {
		t.Errorf("asked for %v, want the node to become a worker", change)
	}
}
