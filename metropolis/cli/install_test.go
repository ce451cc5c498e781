package cli

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/internal/system/disk"
	"metropolis.local/metropolis/internal/trust/ticket"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// installer returns the start of a command line that installs an empty image to a new file.
func installer(t *testing.T) (line, target string) {
	f := must(os.Create(filepath.Join(t.TempDir(), "image")))
	if err := errors.Join(disk.Create(f, make([]byte, disk.BootSize), []byte("root")), f.Close()); err != nil {
		t.Fatal(err)
	}
	target = filepath.Join(t.TempDir(), "disk.img")
	return "install " + target + " --image " + f.Name() + " ", target
}

func parametersOf(target string) *storedv1.Parameters {
	f := must(os.Open(target))
	defer f.Close()
	return must(disk.ReadParameters(f))
}

func textFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// founder is a cluster's answer to a claim.
type founder struct {
	pb.UnimplementedEnrolmentServer
	*cluster
}

func (f founder) ClaimCluster(context.Context, *pb.ClaimClusterRequest) (*pb.ClaimClusterResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	proof := hmac.New(sha256.New, f.bootstrap.GetSecret())
	proof.Write(f.ca.Certificate.Raw)
	owner := f.sign(must(x509.ParsePKIXPublicKey(f.bootstrap.GetOwnerPublicKey())), nil)
	return &pb.ClaimClusterResponse{Authority: f.ca.Certificate.Raw, Proof: proof.Sum(nil), OwnerCertificate: owner}, nil
}

func TestInstallRefusesBeforeAnyChange(t *testing.T) {
	isolate(t)
	install, target := installer(t)
	overlapping := textFile(t, "network: {links: [{name: eth0, addresses: [10.192.0.5/24]}]}")
	for flags, want := range map[string]string{
		"":                                    "give --bootstrap",
		"--bootstrap --join x":                "not both",
		"--join x":                            "not a ticket",
		"--join=":                             "not a ticket",
		"--join x --config f":                 "--config needs --bootstrap",
		"--bootstrap --wipe":                  "needs --to-disk",
		"--bootstrap --to-disk biggest":       "selects no disk",
		"--bootstrap --to-disk=":              "selects no disk",
		"--bootstrap --size 1Gi":              "at least",
		"--bootstrap --context ../x":          "cannot name a context",
		"--bootstrap --image absent":          "make image",
		"--bootstrap --params " + overlapping: "overlaps",
	} {
		fails(t, install+flags).prints("").says(want)
	}
	succeeds(t, "context list -o json").prints("[]")
	if files := must(os.ReadDir(filepath.Dir(target))); len(files) > 0 {
		t.Errorf("made %v", files)
	}
}

func TestInstallerThatJoins(t *testing.T) {
	isolate(t)
	install, target := installer(t)
	text := must(ticket.Format(&storedv1.TicketText{AuthorityHash: []byte("a"), Seeds: []string{"192.0.2.1"}, Secret: []byte("s")}))
	succeeds(t, install+"--to-disk size>=200G --wipe --params", textFile(t, "name: rack-1"), "--join", text+"\n")
	p := parametersOf(target)
	if _, err := ticket.Parse(p.GetTicket()); err != nil || p.GetName() != "rack-1" || p.GetInstall().GetDisk() != "size>=200G" || !p.GetInstall().GetWipe() {
		t.Errorf("the disk holds %v (%v)", p, err)
	}
	fails(t, install+"--join", text).says("This overwrites the file", "--yes")
	succeeds(t, "context list -o json").prints("[]")
}

func TestFirstContactPinsOneCluster(t *testing.T) {
	stranger, twin, own := newCluster(t, "cm"), newCluster(t, "cm"), newCluster(t, "cm", "")
	install, target := installer(t)
	install += "--yes --bootstrap --config " + textFile(t, "name: prod")
	succeeds(t, install).says("--endpoints")
	bootstrap := parametersOf(target).GetBootstrap()
	succeeds(t, install) // keeps the key that the first disk names
	for _, c := range []*cluster{twin, own} {
		c.locked(func() { c.bootstrap = bootstrap })
	}
	stranger.locked(func() {
		stranger.bootstrap = &storedv1.Bootstrap{OwnerPublicKey: bootstrap.GetOwnerPublicKey(), Secret: []byte("guess")}
	})

	succeeds(t, "context list").prints("NAME CURRENT ENDPOINTS prod yes (awaiting first contact) test no " + own.address(1))
	fails(t, "node list").says("has not been contacted", "--endpoints")
	fails(t, "node list --endpoints", stranger.address(1)).says("another cluster")
	succeeds(t, "node list --columns name --endpoints", own.address(1)).prints("NAME node-1 node-2").says("now trusts it")
	fails(t, "node list --timeout 1s --endpoints", twin.address(1)).says("belongs to another cluster")
	succeeds(t, "node list --columns name").prints("NAME node-1 node-2")
	fails(t, install).says("the context prod is another cluster's")

	t.Log("A first contact that ran at the same time loses.")
	if err := must(contexts.DefaultStore()).Pin(&contexts.Context{Name: "prod", Credentials: twin.issue(nil)}); !errors.Is(err, contexts.ErrExists) {
		t.Errorf("pinning a second CA gave %v", err)
	}
}
