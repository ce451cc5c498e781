package standin

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/test/internal/cluster"
)

// The API's address decides the nodes' subnet, whose first address is the host's.
const apiAddress, hostAddress = "10.147.101.2", "10.147.101.1"

// Serve is the mirror of every registry, on the bridge of a cluster that is yet to start, until the test ends.
// The images' names have no host. It returns that cluster's file.
func Serve(t *testing.T, images map[string]v1.Image) (clusterFile string) {
	t.Helper()
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	loopback := httptest.NewServer(handler)
	defer loopback.Close()
	for path, image := range images {
		tag, err := name.NewTag(loopback.Listener.Addr().String() + "/" + path)
		cluster.Must(t, err)
		cluster.Must(t, remote.Write(tag, image))
	}

	mirror := httptest.NewUnstartedServer(handler)
	cluster.Must(t, mirror.Listener.Close())
	var err error
	mirror.Listener, err = (&net.ListenConfig{Control: bindEarly}).Listen(t.Context(), "tcp4", net.JoinHostPort(hostAddress, "0"))
	cluster.Must(t, err)
	mirror.Start()
	t.Cleanup(mirror.Close)
	return fmt.Sprintf("api: {address: %s}\nregistries: [{host: \"*\", mirrors: [%q]}]\n", apiAddress, mirror.URL)
}

// bindEarly lets a socket take the bridge's address before the bridge is made.
func bindEarly(_, _ string, conn syscall.RawConn) error {
	var refusal error
	err := conn.Control(func(fd uintptr) { refusal = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) })
	return errors.Join(err, refusal)
}
