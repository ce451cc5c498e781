package rpc

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/test/bufconn"

	"metropolis.local/metropolis/internal/trust/identity"
)

// busyListener takes a while to turn to each connection.
type busyListener struct {
	net.Listener
	delay time.Duration
}

func (l busyListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	time.Sleep(l.delay)
	return conn, err
}

func TestAClientWaitsForABusyServersHandshake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		own, listener := must(newCluster().NewCurator("node")), bufconn.Listen(64<<10)
		server := NewServer(own, allow, zap.NewNop())
		defer server.Stop()
		go func() { _ = server.Serve(busyListener{listener, 3 * dialTimeout}) }()

		conn := must(Dial("curator", own.ClientTLS(identity.CuratorName), grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return listener.DialContext(ctx)
		})))
		defer conn.Close()
		conn.Connect()
		synctest.Wait()
		conn.WaitForStateChange(t.Context(), connectivity.Connecting)
		if state := conn.GetState(); state != connectivity.Ready {
			t.Errorf("the connection is %v, want it ready", state)
		}
	})
}
