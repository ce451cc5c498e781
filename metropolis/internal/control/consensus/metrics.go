package consensus

import (
	"context"
	"net"
	"net/http"
	"path/filepath"

	"metropolis.local/metropolis/internal/metrics"
)

// metricsSocket answers before etcd has a quorum, which the client socket does not. etcd ignores the
// path of this one URL, so the name is relative to its working directory, runDir.
const metricsSocket = "metrics.sock"

func etcdMetrics() metrics.Component {
	return metrics.Component{Name: "etcd", URL: "http://etcd/metrics", Transport: socketTransport(filepath.Join(runDir, metricsSocket))}
}

// socketTransport sends each request over a new connection to a UNIX socket.
func socketTransport(path string) *http.Transport {
	return &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}}
}
