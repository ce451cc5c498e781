package conformance

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"path"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/sys/unix"
	images "k8s.io/kubernetes/test/utils/image"

	"metropolis.local/metropolis/test/internal/cluster"
)

const (
	// The API's address decides the nodes' subnet, whose first address is the host's.
	apiAddress  = "10.147.101.2"
	hostAddress = "10.147.101.1"
	// registryHost does not exist, so its images can come only from the mirror.
	registryHost = "images.metropolis.test"
)

// serveStandIns serves the stand-in images on the cluster's bridge until the test ends. It returns a
// cluster file that names the mirror, and a list of repositories that sends the suite there.
func serveStandIns(t *testing.T, tools string) (clusterFile, repositories string) {
	t.Helper()
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	loopback := httptest.NewServer(handler)
	defer loopback.Close()
	for id, standIn := range standIns(t, tools) {
		nameAndTag := path.Base(images.GetE2EImage(id))
		tag, err := name.NewTag(loopback.Listener.Addr().String() + "/" + nameAndTag)
		cluster.Must(t, err)
		cluster.Must(t, remote.Write(tag, standIn.image(t, nameAndTag)))
	}

	mirror := httptest.NewUnstartedServer(handler)
	cluster.Must(t, mirror.Listener.Close())
	var err error
	mirror.Listener, err = (&net.ListenConfig{Control: bindEarly}).Listen(t.Context(), "tcp4", net.JoinHostPort(hostAddress, "0"))
	cluster.Must(t, err)
	mirror.Start()
	t.Cleanup(mirror.Close)

	for _, key := range []string{
		"promoterE2e", "buildImage", "invalid", "gcEtcd", "gc", "sigStorage", "private", "dockerLibrary", "cloudProviderGcp",
	} {
		repositories += fmt.Sprintf("%sRegistry: %s\n", key, registryHost)
	}
	return fmt.Sprintf("api: {address: %s}\nregistries: [{host: %s, mirrors: [%q]}]\n", apiAddress, registryHost, mirror.URL), repositories
}

// bindEarly lets a socket take the bridge's address before the bridge is made.
func bindEarly(_, _ string, conn syscall.RawConn) error {
	var refusal error
	err := conn.Control(func(fd uintptr) { refusal = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) })
	return errors.Join(err, refusal)
}
