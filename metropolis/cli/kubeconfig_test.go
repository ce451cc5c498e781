package cli

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"metropolis.local/metropolis/cli/internal/contexts"
)

func TestKubeconfigKeepsTheUsersEntries(t *testing.T) {
	c := newCluster(t, "cm,kc", "cm,kc")
	path := os.Getenv("KUBECONFIG")
	theirs := clientcmdapi.NewConfig()
	theirs.Clusters["theirs"] = &clientcmdapi.Cluster{Server: apiServerURL(c.address(9))}
	if err := clientcmd.WriteToFile(*theirs, path); err != nil {
		t.Fatal(err)
	}
	wantServer := func(address string) {
		t.Helper()
		succeeds(t, "kubeconfig")
		config := must(clientcmd.LoadFromFile(path))
		if got := config.Clusters[config.CurrentContext].Server; got != apiServerURL(address) || len(config.Clusters) != 2 {
			t.Errorf("got %s among %d clusters, want %s among 2", got, len(config.Clusters), address)
		}
	}
	c.stop["node-1/apiserver"]()
	wantServer(c.address(2))
	c.locked(func() { c.floating = c.address(100) })
	wantServer(c.address(100))

	succeeds(t, "context delete test --yes")
	if config := must(clientcmd.LoadFromFile(path)); len(config.Clusters) != 1 || len(config.AuthInfos) != 0 || config.CurrentContext != "" {
		t.Errorf("got %+v, want only the user's own cluster", config)
	}
}

func TestCredentialIsCachedRenewedAndOutlastsTheCurators(t *testing.T) {
	c := newCluster(t, "cm,kc")
	store := must(contexts.DefaultStore())
	age := func(expires time.Duration) {
		var cached kubernetesCredential
		err := json.Unmarshal(must(os.ReadFile(store.Path("test", credentialFile))), &cached)
		cached.Renew, cached.Expires = time.Now().Add(-time.Hour), time.Now().Add(expires)
		if err := errors.Join(err, store.Write("test", credentialFile, must(json.Marshal(cached)))); err != nil {
			t.Fatal(err)
		}
	}
	wantIssued := func(want int) {
		t.Helper()
		if out := succeeds(t, credentialCommand).stdout; !strings.Contains(out, "BEGIN CERTIFICATE") {
			t.Errorf("got %s, want a certificate", out)
		}
		c.locked(func() {
			if c.issued != want {
				t.Errorf("%d certificates were issued, want %d", c.issued, want)
			}
		})
	}
	wantIssued(1)
	wantIssued(1)
	age(time.Hour)
	wantIssued(2)

	c.kill("node-1")
	age(time.Hour)
	wantIssued(2)
	age(-time.Second)
	fails(t, credentialCommand+" --timeout 1s").says("a Kubernetes certificate")
}

func TestKubectl(t *testing.T) {
	c := newCluster(t, "cm,kc", "cm,kc")
	c.stop["node-1/apiserver"]()
	kubectl := func(wantSuccess bool, want, line string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), must(os.Executable()), strings.Fields(line)...)
		cmd.Env = append(os.Environ(), asMetroctl+"=1", "HOME="+t.TempDir())
		if out, err := cmd.CombinedOutput(); (err == nil) != wantSuccess || !strings.Contains(string(out), want) {
			t.Errorf("metroctl %s: got %v and %s, want %q", line, err, out, want)
		}
	}
	kubectl(true, c.address(2), "--context test kubectl get --raw /host")
	kubectl(false, "no such context", "--context theirs kubectl get --raw /host")
	kubectl(false, `context "theirs" does not exist`, "kubectl --context theirs get --raw /host")
	kubectl(true, "clientVersion", "--context theirs kubectl version --client -o json")
	if _, err := os.Stat(os.Getenv("KUBECONFIG")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the user's kubeconfig was touched: %v", err)
	}
}
